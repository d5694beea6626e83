//! The sizes of a linked-in kernel's arguments, which only its GPU code knows.

use std::slice;

const BUNDLE: &[u8; 24] = b"__CLANG_OFFLOAD_BUNDLE__";

/// What the compiler passes to `__hipRegisterFatBinary`.
#[repr(C)]
pub struct FatBinary {
    pub magic_and_version: [u32; 2],
    pub bundle: *const u8,
}

impl FatBinary {
    /// The code for the first GPU in the bundle, as all take the same arguments. `None` if the
    /// bundle is compressed.
    ///
    /// # Safety
    /// `bundle` points to a whole bundle that is never unloaded.
    pub unsafe fn code(&self) -> Option<&'static [u8]> {
        // SAFETY: every range below is one that the bundle's own table says is there.
        let bytes = |at, count| unsafe { slice::from_raw_parts(self.bundle.add(at), count) };
        let word = |at| usize::from_le_bytes(bytes(at, 8).try_into().unwrap());
        if bytes(0, BUNDLE.len()) != BUNDLE {
            return None;
        }
        let mut entry = BUNDLE.len() + 8;
        for _ in 0..word(BUNDLE.len()) {
            let [start, size, name_length] = [0, 8, 16].map(|field| word(entry + field));
            // The host's entry is empty.
            if size > 0 {
                return Some(bytes(start, size));
            }
            entry += 24 + name_length;
        }
        None
    }
}

/// The code has a MessagePack map for each kernel, with sorted keys: `.args` is before `.name`.
pub fn argument_sizes(code: &[u8], kernel: &[u8]) -> Option<Vec<usize>> {
    let length = match kernel.len() {
        length @ ..32 => vec![0xa0 | length as u8],
        length @ 32..256 => vec![0xd9, length as u8],
        length => vec![0xda, (length >> 8) as u8, length as u8],
    };
    let name = [b"\xa5.name", &length[..], kernel].concat();
    let before = &code[..positions(code, &name).next()?];
    let arguments = &before[positions(before, b"\xa5.args").next_back()?..];

    let values =
        |key: &'static [u8]| positions(arguments, key).map(|at| &arguments[at + key.len()..]);
    let kinds = values(b"\xab.value_kind");
    // The runtime supplies the hidden ones, which come last.
    let given = kinds.take_while(|kind| !kind[1..].starts_with(b"hidden_")).count();
    let size = |value: &[u8]| match *value {
        [small @ ..0x80, ..] | [0xcc, small, ..] => Some(small.into()),
        [0xcd, high, low, ..] => Some(u16::from_be_bytes([high, low]).into()),
        _ => None,
    };
    values(b"\xa5.size").take(given).map(size).collect()
}

fn positions(bytes: &[u8], wanted: &[u8]) -> impl DoubleEndedIterator<Item = usize> {
    (0..bytes.len()).filter(|&at| bytes[at..].starts_with(wanted))
}
