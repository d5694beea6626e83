//! NumPy's files.

use std::io::{Cursor, Write};

use pillion_protocol::fuzzing::{Choices, Parser};
use pillion_protocol::{DType, limits, shape, strings};
use zip::CompressionMethod;
use zip::write::SimpleFileOptions;

use crate::cli::npy::{Array, read_archive, read_array};

pub const NPY: Parser = Parser { check: npy, seeds: npy_seeds };
pub const NPZ: Parser = Parser { check: npz, seeds: npz_seeds };
pub const LAYOUTS: Parser =
    Parser { check: layouts, seeds: || vec![vec![3, 2, 3, 4, 2, 1, 1], vec![1, 5, 0, 0, 0]] };

fn npy(input: &[u8]) -> bool {
    let Ok(array) = read_array(input) else { return false };
    check_array(&array);
    assert!(read_array(&input[..input.len() - 1]).is_err(), "a cut file was read");
    true
}

fn npz(input: &[u8]) -> bool {
    let Ok(arrays) = read_archive(Cursor::new(input)) else { return false };
    assert!(arrays.len() <= limits::TENSORS);
    arrays.iter().for_each(|(_, array)| check_array(array));
    true
}

fn check_array(Array { layout, bytes }: &Array) {
    shape::check_len(layout.dtype, &layout.shape, bytes.len()).unwrap();
    if layout.dtype == DType::Bytes {
        strings::split(bytes, layout.elements()).unwrap();
    }
}

/// Each element holds its row-major index, however the file orders axes and bytes.
fn layouts(input: &[u8]) -> bool {
    let choices = &mut Choices(input);
    let shape = choices.list(5, |choices| choices.number() as usize);
    let (size, is_big, is_fortran) = (choices.pick(&[2, 4, 8]), choices.flag(), choices.flag());
    let count = shape.iter().fold(1, |count: usize, &length| count.saturating_mul(length));
    let stored = |position: usize| {
        let (mut rest, mut index) = (position, 0);
        for &length in &shape {
            (index, rest) = (index * length + rest % length, rest / length);
        }
        let mut bytes = if is_fortran { index } else { position }.to_le_bytes()[..size].to_vec();
        if is_big {
            bytes.reverse();
        }
        bytes
    };
    let is_whole = count <= 1024;
    let data: Vec<u8> = (0..if is_whole { count } else { 0 }).flat_map(stored).collect();
    let code = format!("{}u{size}", if is_big { '>' } else { '<' });
    let array = read_array(&file(1, &code, is_fortran, &shape, &data)[..]);
    let dtype = [DType::UInt16, DType::UInt32, DType::UInt64][size / 4];
    assert_eq!(array.is_ok(), is_whole && shape::checked_size(dtype, &shape).is_ok());
    let Ok(Array { layout, bytes }) = array else { return false };
    assert_eq!((layout.dtype, &layout.shape[..]), (dtype, &shape[..]));
    assert!((0..count).flat_map(|index| index.to_le_bytes().into_iter().take(size)).eq(bytes));
    true
}

fn file(version: u8, code: &str, is_fortran: bool, shape: &[usize], data: &[u8]) -> Vec<u8> {
    let order = if is_fortran { "True" } else { "False" };
    let shape: String = shape.iter().map(|length| format!("{length}, ")).collect();
    let header = format!("{{'descr': '{code}', 'fortran_order': {order}, 'shape': ({shape}), }}\n");
    let len = &(header.len() as u32).to_le_bytes()[..if version == 1 { 2 } else { 4 }];
    [b"\x93NUMPY", &[version, 0][..], len, header.as_bytes(), data].concat()
}

fn npy_seeds() -> Vec<Vec<u8>> {
    vec![
        file(1, "<f4", false, &[2, 3], &[1; 24]),
        file(2, ">i2", true, &[2, 2], b"abcdefgh"),
        file(3, "|b1", false, &[], &[1]),
        file(1, "<V2", true, &[4, 0], &[]),
        file(1, "|S3", false, &[2], b"ab\0cde"),
        file(1, ">U1", true, &[1, 2], b"\0\0\0a\0\0\0\xe9"),
    ]
}

fn npz_seeds() -> Vec<Vec<u8>> {
    let archive = |(method, is_large)| {
        let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
        let options = SimpleFileOptions::default().compression_method(method).large_file(is_large);
        for (name, array) in ["a.npy", "b"].into_iter().zip(npy_seeds()) {
            archive.start_file(name, options).unwrap();
            archive.write_all(&array).unwrap();
        }
        archive.finish().unwrap().into_inner()
    };
    [(CompressionMethod::Stored, true), (CompressionMethod::Deflated, false)].map(archive).into()
}
