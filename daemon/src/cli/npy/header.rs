//! The start of a .npy file. `npyz` can read it too, but allocates whatever length it claims,
//! overflows on its shape, and takes time that doubles with each nested bracket.

use std::io::Read;

use anyhow::{Context, anyhow, bail, ensure};
use serde::Deserialize;

/// The most that the format's first version can state. Only records need more.
const HEADER_BYTES: usize = u16::MAX as usize;

/// From a Python literal to an inline table of TOML. Python 2 wrote `3L`. No type that we take has
/// any of these in its name.
const SPELLINGS: [(&str, &str); 6] =
    [(":", "="), ("(", "["), (")", "]"), ("True", "true"), ("False", "false"), ("L", "")];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Header {
    /// A list, for records.
    pub descr: toml::Value,
    pub fortran_order: bool,
    /// Not yet checked against the limits.
    pub shape: Vec<usize>,
}

impl Header {
    pub fn read(reader: &mut impl Read) -> anyhow::Result<Self> {
        let text = read_text(reader).context("not a .npy file")?;
        let text = SPELLINGS.iter().fold(text, |text, (python, toml)| text.replace(python, toml));
        let header = text.trim().parse().and_then(toml::Value::try_into);
        header.map_err(|cause| anyhow!("its header: {}", cause.message()))
    }
}

fn read_text(reader: &mut impl Read) -> anyhow::Result<String> {
    let (mut start, mut len) = ([0; 8], [0; 4]);
    reader.read_exact(&mut start)?;
    match start.strip_prefix(b"\x93NUMPY") {
        Some([1, 0]) => reader.read_exact(&mut len[..2])?,
        Some([2 | 3, 0]) => reader.read_exact(&mut len)?,
        Some(version) => bail!("expected a version from 1 to 3, got {version:?}"),
        None => bail!("it does not start as one"),
    }
    let len = u32::from_le_bytes(len) as usize;
    ensure!(len <= HEADER_BYTES, "a header has at most {HEADER_BYTES} bytes, got {len}");
    let mut text = vec![0; len];
    reader.read_exact(&mut text)?;
    Ok(String::from_utf8_lossy(&text).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::npy::read_array;

    fn file(header: &str) -> Vec<u8> {
        [b"\x93NUMPY\x01\0", &(header.len() as u16).to_le_bytes()[..], header.as_bytes()].concat()
    }

    fn refusal(file: &[u8]) -> String {
        format!("{:#}", read_array(file).err().unwrap())
    }

    fn with_shape(shape: &str) -> Vec<u8> {
        file(&format!("{{'descr': '<f4', 'fortran_order': True, 'shape': {shape}, }}  \n"))
    }

    #[test]
    fn headers_as_each_writer_spells_them() {
        let terse = file(r#"{"shape":[2,3],"fortran_order":True,"descr":"<f4"}"#);
        for file in [with_shape("(2, 3)"), with_shape("(2, 3, )"), with_shape("(2L, 3L)"), terse] {
            let Header { descr, fortran_order, shape } = Header::read(&mut &file[..]).unwrap();
            assert_eq!((descr.as_str(), fortran_order, shape), (Some("<f4"), true, vec![2, 3]));
        }
    }

    #[test]
    fn numbers_are_checked_before_they_are_used() {
        assert!(refusal(&with_shape("(9999999999, 9999999999, 9999999)")).contains("at most"));
        assert!(refusal(&with_shape("(99999999999999999999,)")).contains("its header"));
        assert!(refusal(&with_shape("(-1,)")).contains("its header"));
        assert!(refusal(b"\x93NUMPY\x02\0\xff\xff\xff\xff").contains("at most 65535 bytes"));
    }

    #[test]
    fn nothing_nests() {
        assert!(refusal(&with_shape(&"(".repeat(60_000))).contains("its header"));
        let records = file("{'descr': [('a', '<f4')], 'fortran_order': False, 'shape': ()}");
        assert!(refusal(&records).contains("got records"));
    }

    #[test]
    fn every_key_is_needed_and_nothing_may_follow() {
        assert!(refusal(&file("{'descr': '<f4', 'shape': ()}")).contains("fortran_order"));
        assert!(refusal(&with_shape("()} {'shape': ()")).contains("its header"));
    }
}
