//! Finds the file behind a shared mapping of this process.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use pillion_protocol::{Result, error, fail};

/// One line of /proc/self/maps.
pub struct Mapping<'a> {
    pub start: usize,
    pub end: usize,
    is_shared: bool,
    pub offset: usize,
    /// Its device's two numbers, and its inode.
    identity: (u32, u32, u64),
    pub path: &'a str,
}

/// The file, and the offset in it of the bytes at `address`.
pub fn find(address: usize, size: usize) -> Result<(File, usize)> {
    let maps = fs::read("/proc/self/maps")
        .map_err(|cause| error!(Unavailable, "cannot read /proc/self/maps: {cause}"))?;
    let maps = String::from_utf8_lossy(&maps);
    let Some((mapping, offset)) = shared_at(&maps, address, size) else {
        fail!(
            InvalidRequest,
            "this memory is private to its process, so the daemon cannot map it; get memory from \
             the client or from POSIX shared memory, or pass it as it is, at one copy"
        );
    };
    let is_it = |path: &Path| {
        let identity = |file: fs::Metadata| {
            (rustix::fs::major(file.dev()), rustix::fs::minor(file.dev()), file.ino())
        };
        path.metadata().is_ok_and(|file| file.is_file() && identity(file) == mapping.identity)
    };
    // One that has lost its name is still open somewhere, usually.
    let descriptors =
        fs::read_dir("/proc/self/fd").into_iter().flatten().flatten().map(|entry| entry.path());
    let mut paths = std::iter::once(mapping.path.into()).chain(descriptors);
    match paths
        .find(|path| is_it(path))
        .and_then(|path| File::options().read(true).write(true).open(path).ok())
    {
        Some(file) => Ok((file, offset)),
        None => fail!(
            InvalidRequest,
            "this memory is shared as {:?}, which cannot be opened for writing; keep its descriptor open",
            mapping.path
        ),
    }
}

/// The shared mapping that holds these bytes, and their offset in its file.
pub fn shared_at(maps: &str, address: usize, size: usize) -> Option<(Mapping<'_>, usize)> {
    let holds = |mapping: &Mapping<'_>| {
        mapping.start <= address && address.saturating_add(size) <= mapping.end
    };
    let mapping = maps.lines().filter_map(parse).find(holds).filter(|mapping| mapping.is_shared)?;
    let offset = mapping.offset.checked_add(address - mapping.start)?;
    Some((mapping, offset))
}

fn parse(line: &str) -> Option<Mapping<'_>> {
    let hex = |text| usize::from_str_radix(text, 16).ok();
    let mut fields = line.splitn(6, ' ');
    let ((start, end), access, offset) =
        (fields.next()?.split_once('-')?, fields.next()?, fields.next()?);
    let (major, minor) = fields.next()?.split_once(':')?;
    Some(Mapping {
        start: hex(start)?,
        end: hex(end)?,
        is_shared: access.ends_with('s'),
        offset: hex(offset)?,
        identity: (hex(major)? as u32, hex(minor)? as u32, fields.next()?.parse().ok()?),
        path: fields.next().unwrap_or_default().trim_start(),
    })
}

#[cfg(test)]
mod tests {
    use super::shared_at;

    #[test]
    fn an_offset_near_the_limit_does_not_overflow() {
        let maps = "10000-20000 rw-s fffffffffffff000 00:05 9 /dev/dri/renderD128";
        let offset = |address| shared_at(maps, address, 1).map(|(_, offset)| offset);
        assert_eq!((offset(0x10fff), offset(0x11000)), (Some(usize::MAX), None));
    }
}
