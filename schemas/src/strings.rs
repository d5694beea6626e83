//! The layout of a tensor of byte strings.

use crate::{Result, error, fail};

pub fn push(encoded: &mut Vec<u8>, string: &[u8]) -> Result<()> {
    let length = u32::try_from(string.len())
        .map_err(|_| error!(InvalidRequest, "a byte string must be shorter than 4 GiB"))?;
    encoded.extend_from_slice(&length.to_le_bytes());
    encoded.extend_from_slice(string);
    Ok(())
}

/// Splits `encoded`, which must hold exactly `count` strings.
pub fn split(mut encoded: &[u8], count: usize) -> Result<Vec<&[u8]>> {
    let mut strings = Vec::with_capacity(count.min(encoded.len() / 4));
    while strings.len() < count {
        let next = encoded
            .split_first_chunk()
            .and_then(|(length, rest)| rest.split_at_checked(u32::from_le_bytes(*length) as usize));
        let Some((string, rest)) = next else {
            fail!(
                InvalidRequest,
                "expected {count} byte strings, each after its 4-byte length, but the data ends \
                 after {}",
                strings.len()
            );
        };
        strings.push(string);
        encoded = rest;
    }
    if !encoded.is_empty() {
        fail!(InvalidRequest, "expected {count} byte strings, got {} bytes more", encoded.len());
    }
    Ok(strings)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_exact_bytes_split() {
        let strings: [&[u8]; 3] = [b"", b"a\0b", b"\xff"];
        let mut encoded = Vec::new();
        strings.iter().for_each(|string| push(&mut encoded, string).unwrap());
        assert_eq!(split(&encoded, 3).unwrap(), strings);
        assert!(split(&encoded, 2).is_err() && split(&encoded, 4).is_err());
        assert!((0..encoded.len()).all(|cut| split(&encoded[..cut], 3).is_err()));
    }
}
