//! Shared memory that the program has already.

use std::fmt;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Weak};

use pillion_memory::device::Gpu;
use pillion_protocol::device::Shared;
use pillion_protocol::shape::{self, Shape};
use pillion_protocol::{Body, Builder, DType, Result, body, fail, wire};

use crate::buffer::Returns;
use crate::call::Call;
use crate::link::Link;

/// The program's own memory, on the host or on a GPU, which the daemon now maps too.
///
/// It is released once it, its views and the requests that use them are gone.
#[derive(Clone)]
pub struct Region(Arc<Registration>);

/// A tensor inside a [`Region`]. The program reads and writes it through its own mapping, and
/// must leave it alone while [`View::is_busy`].
pub struct View(pub(crate) Arc<Window>);

struct Registration {
    link: Weak<Link>,
    connection: Returns,
    id: u64,
    size: usize,
}

pub(crate) struct Window {
    pub connection: Returns,
    pub extent: wire::Extent,
    /// Keeps the memory registered, and reserved.
    pub _owner: Box<dyn Send + Sync>,
    pub dtype: DType,
    pub shape: Shape,
}

#[derive(Clone, Copy)]
pub(crate) enum Memory<'a> {
    Sealed(BorrowedFd<'a>),
    File(BorrowedFd<'a>),
    Device(Gpu, Shared<'a>),
}

impl Region {
    pub(crate) fn register(
        link: &Arc<Link>,
        memory: Memory<'_>,
        offset: usize,
        size: usize,
    ) -> Result<Self> {
        let id = link.new_id();
        let encode = |builder: &mut Builder| memory.encode(builder, id, offset, size);
        Call::control(link, memory.descriptor(), encode)?.wait()?;
        Ok(Self::adopt(link, id, size))
    }

    /// Takes over a region that the daemon knows as `id`.
    pub(crate) fn adopt(link: &Arc<Link>, id: u64, size: usize) -> Self {
        let (connection, link) = (link.returns.clone(), Arc::downgrade(link));
        Self(Arc::new(Registration { link, connection, id, size }))
    }

    /// Its size in bytes.
    pub fn size(&self) -> usize {
        self.0.size
    }

    /// The tensor that starts `offset` bytes into the region.
    pub fn view(&self, offset: usize, dtype: DType, shape: &[usize]) -> Result<View> {
        let Some(size) = shape::checked_size(dtype, shape)? else {
            fail!(InvalidRequest, "a view holds numbers; send byte strings with `Input::strings`");
        };
        let available = self.0.size;
        if offset.checked_add(size).is_none_or(|end| end > available) {
            fail!(
                InvalidRequest,
                "{size} bytes at offset {offset} do not fit in a region of {available} bytes"
            );
        }
        let extent = wire::Extent::new(self.0.id, offset as u64, size as u64);
        let (connection, _owner) = (self.0.connection.clone(), Box::new(self.clone()));
        Ok(View(Arc::new(Window { connection, extent, _owner, dtype, shape: shape.into() })))
    }
}

impl View {
    /// Whether the daemon may still read or write it. After a timeout or a cancel that lasts
    /// until the daemon has let go, which any later call or [`crate::Client::progress`] notices.
    pub fn is_busy(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

impl Window {
    pub fn extent(&self, connection: &Returns) -> Option<wire::Extent> {
        Arc::ptr_eq(&self.connection, connection).then_some(self.extent)
    }
}

impl<'a> Memory<'a> {
    pub fn descriptor(self) -> Option<BorrowedFd<'a>> {
        match self {
            Self::Sealed(file) | Self::File(file) => Some(file),
            Self::Device(_, shared) => shared.descriptor(),
        }
    }

    pub fn encode(self, builder: &mut Builder, region: u64, offset: usize, size: usize) -> Body {
        let (memory_type, memory) = match self {
            Self::Sealed(_) => {
                let sealed = wire::SealedMemory::create(builder, &wire::SealedMemoryArgs {});
                (wire::Memory::SealedMemory, sealed.as_union_value())
            }
            Self::File(_) => {
                let file = wire::FileMemory::create(builder, &wire::FileMemoryArgs {});
                (wire::Memory::FileMemory, file.as_union_value())
            }
            Self::Device(gpu, shared) => shared.encode(builder, gpu),
        };
        let (memory, offset, size) = (Some(memory), offset as u64, size as u64);
        body!(
            builder,
            RegisterRegion,
            RegisterRegionArgs { region, memory_type, memory, offset, size }
        )
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if let Some(link) = self.link.upgrade() {
            link.release_region(self.id);
        }
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Region({} bytes)", self.0.size)
    }
}

impl fmt::Debug for View {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "View({} {:?})", self.0.dtype, self.0.shape)
    }
}
