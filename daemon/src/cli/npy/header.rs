//! The start of a .npy file. `npyz` can read it too, but allocates whatever length it claims,
//! overflows on its shape, and takes time that doubles with each nested bracket.

use std::io::Read;

use anyhow::{Context, bail, ensure};
use npyz::TypeStr;
use pillion_protocol::shape::Shape;

/// The most that the format's first version can state. Only records need more.
const HEADER_BYTES: usize = u16::MAX as usize;

pub struct Header {
    pub kind: TypeStr,
    pub is_fortran: bool,
    /// Not yet checked against the limits.
    pub shape: Shape,
}

impl Header {
    pub fn read(reader: &mut impl Read) -> anyhow::Result<Self> {
        let text = read_text(reader).context("not a .npy file")?;
        let mut literal = Literal(&text);
        let (mut kind, mut is_fortran, mut shape) = (None, None, None);
        literal.items("{", "}", |literal| {
            let key = literal.string()?;
            literal.expect(":")?;
            match key {
                "descr" if literal.skip("[") => {
                    bail!("expected plain numbers or strings, got records")
                }
                "descr" => kind = Some(literal.string()?.parse()?),
                "fortran_order" => is_fortran = Some(literal.boolean()?),
                "shape" => shape = Some(literal.shape()?),
                _ => bail!("its header has the unknown key {key:?}"),
            }
            Ok(())
        })?;
        let (Some(kind), Some(is_fortran), Some(shape), "") =
            (kind, is_fortran, shape, literal.0.trim())
        else {
            bail!("expected a header of `descr`, `fortran_order` and `shape` alone");
        };
        Ok(Self { kind, is_fortran, shape })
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

/// What is left of a Python literal.
struct Literal<'a>(&'a str);

impl<'a> Literal<'a> {
    fn skip(&mut self, word: &str) -> bool {
        self.0 = self.0.trim_start();
        self.0.strip_prefix(word).inspect(|rest| self.0 = rest).is_some()
    }

    fn expect(&mut self, word: &str) -> anyhow::Result<()> {
        ensure!(self.skip(word), "expected `{word}` in its header, got `{:.20}`", self.0);
        Ok(())
    }

    fn items(
        &mut self,
        open: &str,
        close: &str,
        mut item: impl FnMut(&mut Self) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        self.expect(open)?;
        while !self.skip(close) {
            item(self)?;
            if !self.skip(",") {
                return self.expect(close);
            }
        }
        Ok(())
    }

    fn string(&mut self) -> anyhow::Result<&'a str> {
        let quote = if self.skip("\"") { '"' } else { self.expect("'").map(|()| '\'')? };
        let (string, rest) = self.0.split_once(quote).context("its header ends inside a string")?;
        self.0 = rest;
        Ok(string)
    }

    fn boolean(&mut self) -> anyhow::Result<bool> {
        if self.skip("True") { Ok(true) } else { self.expect("False").map(|()| false) }
    }

    fn shape(&mut self) -> anyhow::Result<Shape> {
        let (open, close) = if self.skip("[") { ("", "]") } else { ("(", ")") };
        let mut shape = Shape::new();
        self.items(open, close, |literal| {
            let rest = literal.0.trim_start_matches(|character: char| character.is_ascii_digit());
            let length = literal.0[..literal.0.len() - rest.len()].parse();
            shape.push(
                length.with_context(|| format!("expected a length, got `{:.20}`", literal.0))?,
            );
            // Python 2 wrote `3L`.
            literal.0 = rest.strip_prefix('L').unwrap_or(rest);
            Ok(())
        })?;
        Ok(shape)
    }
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
            let Header { kind, is_fortran, shape } = Header::read(&mut &file[..]).unwrap();
            assert_eq!((&*kind.to_string(), is_fortran, &shape[..]), ("<f4", true, &[2, 3][..]));
        }
    }

    #[test]
    fn numbers_are_checked_before_they_are_used() {
        assert!(refusal(&with_shape("(9999999999, 9999999999, 9999999)")).contains("at most"));
        assert!(refusal(&with_shape("(99999999999999999999,)")).contains("expected a length"));
        assert!(refusal(&with_shape("(-1,)")).contains("expected a length"));
        assert!(refusal(b"\x93NUMPY\x02\0\xff\xff\xff\xff").contains("at most 65535 bytes"));
    }

    #[test]
    fn nothing_nests() {
        assert!(refusal(&with_shape(&"(".repeat(60_000))).contains("expected a length"));
        assert!(refusal(&file("{'descr': [('a', '<f4')], ")).contains("got records"));
    }

    #[test]
    fn every_key_is_needed_and_nothing_may_follow() {
        assert!(refusal(&file("{'descr': '<f4', 'shape': ()}")).contains("fortran_order"));
        assert!(refusal(&with_shape("()} {'shape': ()")).contains("alone"));
    }
}
