//! Borrowed memory on the host or a GPU, and copies between any two places.

use std::collections::btree_map::{BTreeMap, Entry};
use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::LazyLock;

use pillion::raw::{self, error, fail};
use pillion::{AnyTensor, Client, DType, Device, DeviceBuffer, Result};
use pillion_memory::device::{Api, Gpu, Stream};
use pillion_memory::{Runs, Span};

/// Triton does not say whose GPUs it means, but a build for ROCm has HIP linked in.
static API: LazyLock<Api> = LazyLock::new(|| {
    // SAFETY: the name is a C string, and the address is not used.
    let hip = unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"hipMalloc".as_ptr()) };
    if hip.is_null() { Api::Cuda } else { Api::Hip }
});

#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    Host,
    /// By its number in this process.
    Gpu(usize),
}

/// Memory to read.
pub struct Bytes<'a> {
    start: *const u8,
    size: usize,
    place: Place,
    lifetime: PhantomData<&'a [u8]>,
}

/// Memory to write.
pub struct BytesMut<'a>(Bytes<'a>);

/// Memory on a GPU that the daemon sees too.
pub struct SharedBuffer {
    buffer: DeviceBuffer,
    place: Place,
}

/// Each copy is complete when it returns.
#[derive(Default)]
pub struct Copier {
    streams: BTreeMap<usize, Stream>,
}

impl<'a> Bytes<'a> {
    /// # Safety
    /// Unless `start` is null, the bytes must be readable in `place` for `'a`.
    pub unsafe fn from_raw(start: *const u8, size: usize, place: Place) -> Self {
        Self { start, size, place, lifetime: PhantomData }
    }

    pub fn of(bytes: &'a [u8]) -> Self {
        Self { start: bytes.as_ptr(), size: bytes.len(), place: Place::Host, lifetime: PhantomData }
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn place(&self) -> Place {
        self.place
    }

    /// # Safety
    /// The span must not be used after `'a`, nor written unless this is a [`BytesMut`].
    unsafe fn span(&self) -> Result<Span> {
        let start = NonNull::new(self.start.cast_mut())
            .ok_or_else(|| error!(Overloaded, "Triton gave no buffer for {} bytes", self.size))?;
        let gpu = match self.place {
            Place::Host => None,
            Place::Gpu(ordinal) => Some(gpu(ordinal)?),
        };
        // SAFETY: the caller's promise.
        Ok(unsafe { Span::borrowed(start, self.size, gpu) })
    }
}

impl BytesMut<'_> {
    /// # Safety
    /// Unless `start` is null, the bytes must be writable in `place` for as long as this lives.
    pub unsafe fn from_raw(start: *mut u8, size: usize, place: Place) -> Self {
        Self(Bytes { start, size, place, lifetime: PhantomData })
    }
}

impl SharedBuffer {
    pub fn allocate(client: &Client, ordinal: usize, size: usize) -> Result<Self> {
        let buffer =
            client.allocate_on(&Device::open(&format!("{}:{ordinal}", API.name()))?, size)?;
        Ok(Self { buffer, place: Place::Gpu(ordinal) })
    }

    pub fn buffer(&self) -> &DeviceBuffer {
        &self.buffer
    }

    pub fn place(&self) -> Place {
        self.place
    }

    /// Its first `size` bytes.
    pub fn bytes(&self, size: usize) -> Bytes<'_> {
        let size = size.min(self.buffer.size());
        // SAFETY: the buffer has that many, and is borrowed.
        unsafe { Bytes::from_raw(self.buffer.as_ptr().cast(), size, self.place) }
    }

    /// Its first `size` bytes.
    pub fn bytes_mut(&mut self, size: usize) -> BytesMut<'_> {
        BytesMut(self.bytes(size))
    }
}

impl Copier {
    /// Fills `target` with the parts, one after another.
    pub fn fill(&mut self, target: BytesMut<'_>, parts: &[Bytes<'_>]) -> Result<()> {
        let (expected, got) = (target.0.size, total_size(parts));
        if expected != got {
            fail!(InvalidRequest, "expected {expected} bytes, got {got}");
        }
        let mut offset = 0;
        for part in parts.iter().filter(|part| part.size > 0) {
            self.copy(&target, offset, part)?;
            offset += part.size;
        }
        Ok(())
    }

    pub fn join(&mut self, parts: &[Bytes<'_>]) -> Result<Vec<u8>> {
        let mut joined = vec![0; total_size(parts)];
        // SAFETY: the vector is left alone until the target is gone.
        let target = unsafe { BytesMut::from_raw(joined.as_mut_ptr(), joined.len(), Place::Host) };
        self.fill(target, parts).map(|()| joined)
    }

    /// Joins the parts in memory that the daemon reads where it lies.
    pub fn share(
        &mut self,
        client: &Client,
        dtype: DType,
        shape: &[usize],
        parts: &[Bytes<'_>],
    ) -> Result<AnyTensor> {
        let tensor = raw::allocate(client, dtype, shape)?;
        // SAFETY: the tensor is new, so nothing else uses it until the target is gone.
        let target = unsafe {
            BytesMut::from_raw(raw::pointer(&tensor), raw::byte_len(&tensor), Place::Host)
        };
        self.fill(target, parts).map(|()| tensor)
    }

    fn copy(&mut self, target: &BytesMut<'_>, offset: usize, part: &Bytes<'_>) -> Result<()> {
        let ordinal = match (target.0.place, part.place) {
            (Place::Gpu(to), Place::Gpu(from)) if to != from => {
                let on_host = self.join(std::slice::from_ref(part))?;
                return self.copy(target, offset, &Bytes::of(&on_host));
            }
            (Place::Gpu(ordinal), _) | (_, Place::Gpu(ordinal)) => Some(ordinal),
            (Place::Host, Place::Host) => None,
        };
        // SAFETY: only the target is written, and waiting makes the stream let go of both.
        let (to, from) = unsafe { (target.0.span()?, part.span()?) };
        let runs = Runs::one(offset, 0, part.size);
        let copied = match ordinal {
            None => to.copy_from(&from, runs),
            Some(ordinal) => {
                let stream = self.stream(ordinal)?;
                let queued = stream.copy(&to, &from, runs);
                queued.and(stream.wait())
            }
        };
        copied.map_err(|cause| error!(ModelError, "cannot copy {} bytes: {cause}", part.size))
    }

    fn stream(&mut self, ordinal: usize) -> Result<&mut Stream> {
        Ok(match self.streams.entry(ordinal) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(vacant) => vacant.insert(
                Stream::new(gpu(ordinal)?).map_err(|cause| error!(Unavailable, "{cause}"))?,
            ),
        })
    }
}

pub fn total_size(parts: &[Bytes<'_>]) -> usize {
    parts.iter().map(Bytes::size).sum()
}

fn gpu(ordinal: usize) -> Result<Gpu> {
    let gpus = API.gpus().map_err(|cause| error!(Unavailable, "{cause}"))?;
    gpus.get(ordinal)
        .copied()
        .ok_or_else(|| error!(Unavailable, "this process has no GPU {ordinal}"))
}
