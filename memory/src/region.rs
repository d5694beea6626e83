use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use rustix::fs::{self, MemfdFlags, Mode, SealFlags};
use rustix::shm;

use crate::device::{self, Gpu, pinning};
use crate::mapping::Mapping;
use crate::sigbus::Guard;
use crate::{Backing, Error, Span, check_range, os_error};

/// Shared memory, mapped for as long as any [`Span`] of it lives.
pub struct Region {
    // Dropped first: once the mapping is gone, its addresses can become another's.
    guard: Option<Guard>,
    mapping: Mapping,
    has_ordinary_pages: bool,
    /// A file that can shrink, and the length that it must keep.
    shrinkable: Option<(OwnedFd, usize)>,
}

impl Region {
    /// Makes a memfd whose size can never change.
    pub fn create(size: usize) -> Result<(OwnedFd, Span), Error> {
        let file = fs::memfd_create("pillion", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)
            .map_err(os_error("create shared memory"))?;
        fs::ftruncate(&file, size as u64).map_err(os_error("size shared memory"))?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)
            .map_err(os_error("seal shared memory"))?;
        let span = Self::map_trusted(file.as_fd(), size)?;
        Ok((file, span))
    }

    /// Maps a sealed memfd of ordinary pages. This installs no signal handler, so a library can
    /// use it inside someone else's program.
    pub fn map_trusted(file: BorrowedFd<'_>, size: usize) -> Result<Span, Error> {
        require_seal(file)?;
        Ok(Self::map(file, 0, size)?.into_span(size))
    }

    /// Maps a client's sealed memfd. It is guarded all the same, since one made of huge pages
    /// faults when they run out.
    pub fn map_sealed(file: BorrowedFd<'_>, offset: usize, size: usize) -> Result<Span, Error> {
        require_seal(file)?;
        Ok(Self::map(file, offset, size)?.guarded()?.into_span(size))
    }

    /// Maps a client's POSIX shared memory object, which can shrink at any moment.
    pub fn map_named(name: &str, offset: usize, size: usize) -> Result<Span, Error> {
        Self::map_shrinkable(Self::open_named(name)?, offset, size)
    }

    /// Opens a POSIX shared memory object, by the name that `shm_open` takes.
    pub fn open_named(name: &str) -> Result<OwnedFd, Error> {
        let bare = name.trim_start_matches('/');
        if matches!(bare, "" | "." | "..") || bare.contains(['/', '\0']) {
            return Err(Error::BadName);
        }
        let flags = shm::OFlags::RDWR | shm::OFlags::from_bits_retain(NO_DETOURS.bits());
        shm::open(bare, flags, Mode::empty()).map_err(os_error("open it"))
    }

    /// Maps a client's file in memory, sealed or not.
    pub fn map_file(file: OwnedFd, offset: usize, size: usize) -> Result<Span, Error> {
        match fs::fcntl_get_seals(&file) {
            Ok(seals) if seals.contains(SealFlags::SHRINK) => {
                Self::map_sealed(file.as_fd(), offset, size)
            }
            Ok(_) => Self::map_shrinkable(file, offset, size),
            // Only files in memory can have seals. A page of any other could keep us waiting.
            Err(_) => Err(Error::NotInMemory),
        }
    }

    fn map_shrinkable(file: OwnedFd, offset: usize, size: usize) -> Result<Span, Error> {
        let mut region = Self::map(file.as_fd(), offset, size)?.guarded()?;
        region.shrinkable = Some((file, offset + size));
        *region.mapping.pin.is_open.get_mut() &= pinning::pins_named();
        Ok(region.into_span(size))
    }

    fn map(file: BorrowedFd<'_>, offset: usize, size: usize) -> Result<Self, Error> {
        if size == 0 {
            return Err(Error::Empty);
        }
        check_range(offset, size, file_size(file)?)?;
        let lead = offset % rustix::param::page_size();
        let mut mapping = Mapping::new(file, offset - lead, lead + size)?;
        let has_ordinary_pages =
            fs::fstatfs(file).is_ok_and(|system| system.f_type == libc::TMPFS_MAGIC);
        // A huge page that its owner gives up may never come back, and a GPU would wait for it.
        *mapping.pin.is_open.get_mut() = has_ordinary_pages;
        Ok(Self { guard: None, mapping, has_ordinary_pages, shrinkable: None })
    }

    fn guarded(mut self) -> Result<Self, Error> {
        self.guard = Some(Guard::new(&self.mapping)?);
        Ok(self)
    }

    /// The last `size` bytes of the mapping, which `map` made at least that long.
    fn into_span(self, size: usize) -> Span {
        let Mapping { start, len, .. } = self.mapping;
        // SAFETY: the run lies inside the mapping, which the region owns. Its file cannot shrink,
        // or else a guard puts zero pages in place of those that go.
        unsafe { Span::from_raw(start.add(len - size), size, Arc::new(self)) }
    }
}

/// Anyone can put a symlink or a FIFO in /dev/shm.
const NO_DETOURS: fs::OFlags = fs::OFlags::NOFOLLOW.union(fs::OFlags::NONBLOCK);

impl Backing for Region {
    fn is_sealed(&self) -> bool {
        self.has_ordinary_pages && self.shrinkable.is_none() && self.is_intact()
    }

    fn would_pin(&self) -> bool {
        self.mapping.pin.is_open.load(Ordering::Relaxed)
    }

    fn pin(self: Arc<Self>, gpu: Gpu) -> bool {
        let (start, len) = self.mapping.pages();
        if self.mapping.pin.serves(gpu) {
            return self.is_intact();
        }
        if self.mapping.pin.claim(len) {
            // SAFETY: the mapping undoes the pin before it goes.
            device::release(move || unsafe { self.mapping.pin.attempt(gpu, start, len) });
        }
        false
    }

    fn is_intact(&self) -> bool {
        // The size is checked too, because a cut inside a page gives zeros and no signal.
        let long_enough = |(file, needed): &(OwnedFd, usize)| {
            file_size(file.as_fd()).is_ok_and(|size| size >= *needed)
        };
        !self.guard.as_ref().is_some_and(Guard::has_tripped)
            && self.shrinkable.as_ref().is_none_or(long_enough)
    }
}

fn require_seal(file: BorrowedFd<'_>) -> Result<(), Error> {
    match fs::fcntl_get_seals(file) {
        Ok(seals) if seals.contains(SealFlags::SHRINK) => Ok(()),
        _ => Err(Error::NotSealed),
    }
}

fn file_size(file: BorrowedFd<'_>) -> Result<usize, Error> {
    let status = fs::fstat(file).map_err(os_error("read the memory's size"))?;
    Ok(usize::try_from(status.st_size).unwrap_or(0))
}
