//! NumPy's .npy and .npz files.

mod header;

use std::fs::File;
use std::io::{BufReader, BufWriter, Read, Seek, Write};
use std::path::Path;

use anyhow::{Context, bail, ensure};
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

pub fn read_npy(path: &Path) -> anyhow::Result<Array> {
    let read = || read_array(BufReader::new(File::open(path)?));
    read().with_context(|| format!("cannot read {path:?}"))
}

pub fn read_npz(path: &Path) -> anyhow::Result<Vec<(String, Array)>> {
    let read = || read_archive(BufReader::new(File::open(path)?));
    read().with_context(|| format!("cannot read {path:?}"))
}

pub fn read_archive(reader: impl Read + Seek) -> anyhow::Result<Vec<(String, Array)>> {
    let mut archive = zip::ZipArchive::new(reader)?;
    ensure!(archive.len() <= limits::TENSORS, "it has more than {} arrays", limits::TENSORS);
    let mut arrays = Vec::new();
    for index in 0..archive.len() {
        let entry = archive.by_index(index)?;
        let name = String::from_utf8_lossy(entry.name_raw()).into_owned();
        let name = name.strip_suffix(".npy").unwrap_or(&name);
        arrays
            .push((name.to_owned(), read_array(entry).with_context(|| format!("array {name:?}"))?));
    }
    Ok(arrays)
}

pub fn read_array(mut reader: impl Read) -> anyhow::Result<Array> {
    let Header { kind, is_fortran, shape } = Header::read(&mut reader)?;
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
    let layout = Layout { dtype, shape };
    let element = kind.num_bytes().unwrap_or(usize::MAX);
    let size = element.checked_mul(layout.elements()).filter(|&size| size <= limits::TENSOR_BYTES);
    let size =
        size.with_context(|| format!("a tensor has at most {} bytes", limits::TENSOR_BYTES))?;

    let mut bytes = Vec::new();
    // Asking for a byte more reaches the end, where an archive checks its checksum.
    reader.take(size as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() >= size,
        "{layout} takes {size} bytes, but the file ends after {}",
        bytes.len()
    );
    ensure!(
        bytes.len() == size,
        "more bytes follow the {size} of {layout}; save one array to a file"
    );
    if kind.endianness() == Endianness::Big {
        bytes.chunks_exact_mut(unit).for_each(<[u8]>::reverse);
    }
    if is_fortran {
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
fn decode_strings(
    bytes: &[u8],
    count: usize,
    width: usize,
    unit: usize,
) -> anyhow::Result<Vec<u8>> {
    let mut encoded = Vec::new();
    for index in 0..count {
        let padded = &bytes[index * width..][..width];
        let len = padded
            .iter()
            .rposition(|&byte| byte != 0)
            .map_or(0, |last| (last + 1).next_multiple_of(unit));
        if unit == 1 {
            strings::push(&mut encoded, &padded[..len])?;
        } else {
            let characters = padded[..len]
                .as_chunks()
                .0
                .iter()
                .map(|&raw| char::from_u32(u32::from_le_bytes(raw)));
            let text: String =
                characters.collect::<Option<_>>().context("a string is not valid Unicode")?;
            strings::push(&mut encoded, text.as_bytes())?;
        }
    }
    Ok(encoded)
}

/// A .npz file holds every output by name, and a .npy file the only one.
pub fn write(path: &Path, is_archive: bool, outputs: &[(&str, &AnyTensor)]) -> anyhow::Result<()> {
    let write = || -> anyhow::Result<()> {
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

fn write_array(writer: &mut impl Write, tensor: &AnyTensor) -> anyhow::Result<()> {
    let padded;
    let (code, bytes) = match TYPES.iter().find(|(dtype, _)| *dtype == tensor.dtype()) {
        Some((_, code)) => (format!("<{code}"), tensor.as_bytes()),
        None => {
            padded = encode_strings(&tensor.strings()?)?;
            (padded.0, &padded.1[..])
        }
    };
    let shape: Vec<u64> = tensor.shape().iter().map(|&length| length as u64).collect();
    let dtype = npyz::DType::Plain(code.parse::<TypeStr>()?);
    npyz::WriteOptions::new_header_only()
        .dtype(dtype)
        .shape(&shape)
        .writer(&mut *writer)
        .write_header_only()?;
    Ok(writer.write_all(bytes)?)
}

/// As text if every string is UTF-8, else as bytes.
fn encode_strings(strings: &[&[u8]]) -> anyhow::Result<(String, Vec<u8>)> {
    ensure!(
        strings.iter().all(|string| !string.ends_with(&[0])),
        "NumPy cannot hold a string that ends in NUL"
    );
    let wide = |string: &&[u8]| {
        Some(
            str::from_utf8(string).ok()?.chars().flat_map(|c| u32::from(c).to_le_bytes()).collect(),
        )
    };
    let (letter, unit, items): (_, _, Vec<Vec<u8>>) = match strings.iter().map(wide).collect() {
        Some(items) => ("<U", 4, items),
        None => ("|S", 1, strings.iter().map(|string| string.to_vec()).collect()),
    };
    let width = items.iter().map(Vec::len).max().unwrap_or(0).max(unit);
    let pad = |mut item: Vec<u8>| {
        item.resize(width, 0);
        item
    };
    Ok((format!("{letter}{}", width / unit), items.into_iter().flat_map(pad).collect()))
}
