//! NumPy's .npy and .npz files.

mod header;

use std::fs::File;
use std::io::{BufReader, BufWriter, Read, Seek, Write};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use npyz::{Endianness, TypeChar, TypeStr, WriterBuilder};
use pillion::AnyTensor;
use pillion_protocol::shape::{self, Shape};
use pillion_protocol::{DType, limits, strings};
use pillion_tensor::Layout;
use pillion_tensor::copy::pack;
use zip::write::SimpleFileOptions;

use self::header::Header;

/// NumPy has no bfloat16, and saves the one from `ml_dtypes` as two raw bytes.
const TYPES: [(DType, &str); 13] = [
    (DType::Bool, "b1"),
    (DType::UInt8, "u1"),
    (DType::UInt16, "u2"),
    (DType::UInt32, "u4"),
    (DType::UInt64, "u8"),
    (DType::Int8, "i1"),
    (DType::Int16, "i2"),
    (DType::Int32, "i4"),
    (DType::Int64, "i8"),
    (DType::Float16, "f2"),
    (DType::BFloat16, "V2"),
    (DType::Float32, "f4"),
    (DType::Float64, "f8"),
];

/// Row-major and little-endian, whatever the file was.
pub struct Array {
    pub layout: Layout,
    pub bytes: Vec<u8>,
}

pub fn read_npy(path: &Path) -> Result<Array> {
    let read = || read_array(BufReader::new(File::open(path)?));
    read().with_context(|| format!("cannot read {path:?}"))
}

pub fn read_npz(path: &Path) -> Result<Vec<(String, Array)>> {
    let read = || read_archive(BufReader::new(File::open(path)?));
    read().with_context(|| format!("cannot read {path:?}"))
}

pub fn read_archive(reader: impl Read + Seek) -> Result<Vec<(String, Array)>> {
    let mut archive = zip::ZipArchive::new(reader)?;
    ensure!(archive.len() <= limits::TENSORS, "it has more than {} arrays", limits::TENSORS);
    let mut arrays = Vec::new();
    for index in 0..archive.len() {
        let entry = archive.by_index(index)?;
        let name = String::from_utf8_lossy(entry.name_raw()).into_owned();
        let name = name.strip_suffix(".npy").unwrap_or(&name);
        let array = read_array(entry).with_context(|| format!("array {name:?}"))?;
        arrays.push((name.to_owned(), array));
    }
    Ok(arrays)
}

pub fn read_array(mut reader: impl Read) -> Result<Array> {
    let Header { descr, fortran_order, shape } = Header::read(&mut reader)?;
    let kind = descr.as_str().context("expected plain numbers or strings, got records")?;
    let kind: TypeStr = kind.parse()?;
    let code = format!("{}{}", kind.type_char().to_str(), kind.size_field());
    let (dtype, unit) = match (kind.type_char(), TYPES.iter().find(|(_, known)| *known == code)) {
        (TypeChar::ByteStr, _) => (DType::Bytes, 1),
        (TypeChar::UnicodeStr, _) => (DType::Bytes, 4),
        (TypeChar::Object, _) => {
            bail!("it holds pickled objects; save strings with `.astype(str)`")
        }
        (_, Some(&(dtype, _))) => (dtype, dtype.size().unwrap_or(1)),
        (_, None) => bail!("no model takes the type {kind}"),
    };
    shape::checked_size(dtype, &shape)?;
    let layout = Layout::new(dtype, &shape);
    let element = kind.num_bytes().unwrap_or(usize::MAX);
    let size = element.checked_mul(layout.elements()).filter(|&size| size <= limits::TENSOR_BYTES);
    let size =
        size.with_context(|| format!("a tensor has at most {} bytes", limits::TENSOR_BYTES))?;

    let mut bytes = Vec::new();
    // Asking for a byte more reaches the end, where an archive checks its checksum.
    let len = reader.take(size as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(len >= size, "{layout} takes {size} bytes, but the file ends after {len}");
    ensure!(len == size, "more bytes follow the {size} of {layout}; save one array to a file");
    if kind.endianness() == Endianness::Big {
        bytes.chunks_exact_mut(unit).for_each(<[u8]>::reverse);
    }
    if fortran_order {
        let strides: Shape =
            (0..layout.shape.len()).map(|axis| layout.shape[..axis].iter().product()).collect();
        bytes = pack(&bytes, &layout.shape, &strides, element).context("its strides are wrong")?;
    }
    if dtype == DType::Bytes {
        bytes = decode_strings(&bytes, layout.elements(), element, unit)?;
    }
    Ok(Array { layout, bytes })
}

/// NumPy pads each string with zeros to `width` bytes, of `unit` bytes to a character.
fn decode_strings(bytes: &[u8], count: usize, width: usize, unit: usize) -> Result<Vec<u8>> {
    let mut encoded = Vec::new();
    for index in 0..count {
        let padded = &bytes[index * width..][..width];
        let len = padded.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
        let string = &padded[..len.next_multiple_of(unit)];
        if unit == 1 {
            strings::push(&mut encoded, string)?;
        } else {
            let codes = string.as_chunks().0.iter().copied().map(u32::from_le_bytes);
            let text: Option<String> = codes.map(char::from_u32).collect();
            strings::push(&mut encoded, text.context("a string is not valid Unicode")?.as_bytes())?;
        }
    }
    Ok(encoded)
}

/// A .npz file holds every output by name, and a .npy file the only one.
pub fn write(path: &Path, is_archive: bool, outputs: &[(&str, &AnyTensor)]) -> Result<()> {
    let write = || -> Result<()> {
        let mut file = BufWriter::new(File::create(path)?);
        if !is_archive {
            outputs.iter().try_for_each(|(_, tensor)| write_array(&mut file, tensor))?;
            return Ok(file.flush()?);
        }
        let mut archive = zip::ZipWriter::new(file);
        let options = SimpleFileOptions::default()
            .compression_method(zip::CompressionMethod::Stored)
            .large_file(true);
        for (name, tensor) in outputs {
            archive.start_file(format!("{name}.npy"), options)?;
            write_array(&mut archive, tensor)?;
        }
        Ok(archive.finish()?.flush()?)
    };
    write().with_context(|| format!("cannot write {path:?}"))
}

fn write_array(writer: &mut impl Write, tensor: &AnyTensor) -> Result<()> {
    let padded;
    let (code, bytes) = match TYPES.iter().find(|(dtype, _)| *dtype == tensor.dtype()) {
        Some((_, code)) => (format!("<{code}"), tensor.as_bytes()),
        None => {
            padded = encode_strings(&tensor.strings()?)?;
            (padded.0, &padded.1[..])
        }
    };
    let shape: Vec<u64> = tensor.shape().iter().map(|&length| length as u64).collect();
    let options = npyz::WriteOptions::new_header_only().dtype(npyz::DType::Plain(code.parse()?));
    options.shape(&shape).writer(&mut *writer).write_header_only()?;
    Ok(writer.write_all(bytes)?)
}

/// As text if every string is UTF-8, else as bytes.
fn encode_strings(strings: &[&[u8]]) -> Result<(String, Vec<u8>)> {
    let ends_in_nul = strings.iter().any(|string| string.ends_with(&[0]));
    ensure!(!ends_in_nul, "NumPy cannot hold a string that ends in NUL");
    let wide = |string: &&[u8]| {
        let codes = str::from_utf8(string).ok()?.chars().map(u32::from);
        Some(codes.flat_map(u32::to_le_bytes).collect())
    };
    let (letter, unit, items): (_, _, Vec<Vec<u8>>) = match strings.iter().map(wide).collect() {
        Some(items) => ("<U", 4, items),
        None => ("|S", 1, strings.iter().map(|string| string.to_vec()).collect()),
    };
    let width = items.iter().map(Vec::len).max().unwrap_or(0).max(unit);
    let padded = items.into_iter().flat_map(|item| item.into_iter().pad_using(width, |_| 0));
    Ok((format!("{letter}{}", width / unit), padded.collect()))
}
