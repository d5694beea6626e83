//! Device memory, our own or another process's, as spans.

use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Arc;

use rustix::io::FdFlags;

use super::closing::{self, Closing};
use super::driver::{Cause, Device, Raw, pointer};
use super::{Dependents, Gpu, IPC_HANDLE_BYTES, Stream};
use crate::{Backing, Error, Span, check_range, os_error};

/// What lets another process use a whole allocation.
pub enum Share {
    Ipc([u8; IPC_HANDLE_BYTES]),
    /// A virtual-memory handle, which does not know its own size.
    Descriptor {
        file: OwnedFd,
        size: usize,
    },
}

struct Allocation {
    gpu: Gpu,
    start: Raw,
    kind: Kind,
    dependents: Dependents,
}

#[derive(Clone, Copy)]
enum Kind {
    Own,
    PinnedHost,
    Opened(closing::Key),
    Mapped { pages: Raw, len: usize },
}

impl Backing for Allocation {
    fn gpu(&self) -> Option<Gpu> {
        (!matches!(self.kind, Kind::PinnedHost)).then_some(self.gpu)
    }

    fn dependents(&self) -> Option<&Dependents> {
        Some(&self.dependents)
    }

    fn pin(self: Arc<Self>, gpu: Gpu) -> bool {
        matches!(self.kind, Kind::PinnedHost) && self.gpu.description().api == gpu.description().api
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.dependents.invalidate();
        let (start, kind) = (self.start, self.kind);
        let closing = if let Kind::Opened(key) = kind { Some(Closing::new(key)) } else { None };
        // SAFETY: each call undoes the one that made the allocation, and no stream uses it, since
        // streams hold the spans that they use.
        self.gpu.release(move |device| unsafe {
            let _closing = closing;
            match kind {
                Kind::Own => device.free(start),
                Kind::PinnedHost => device.free_pinned(start),
                Kind::Opened(_) => device.close_ipc(start),
                Kind::Mapped { pages, len } => device
                    .unmap(start, len)
                    .and(device.unreserve(start, len))
                    .and(device.release_pages(pages)),
            }
        });
    }
}

impl Gpu {
    /// It holds whatever its last user left.
    pub fn allocate(self, len: usize) -> Result<Span, Error> {
        let start = self.with(|device| device.allocate(len.max(1)))?;
        self.adopt(start, Kind::Own).span(len)
    }

    /// Host memory that the GPU can copy from and to, with any content.
    pub fn allocate_pinned(self, len: usize) -> Result<Span, Error> {
        let start = self.with(|device| device.allocate_pinned(len.max(1)))?;
        self.adopt(start, Kind::PinnedHost).span(len)
    }

    /// Zeroed memory for another process: by descriptor, or else by IPC handle.
    pub fn allocate_shared(self, len: usize) -> Result<(Span, Share), Error> {
        let (span, share) = match self.allocate_by_descriptor(len) {
            Err(Error::Device(failure)) if failure.cause == Cause::NotSupported => {
                self.allocate_by_handle(len)
            }
            made => made,
        }?;
        let mut stream = Stream::new(self)?;
        stream.zero(&span)?;
        stream.wait()?;
        Ok((span.slice(0, len)?, share))
    }

    pub fn allocate_by_descriptor(self, len: usize) -> Result<(Span, Share), Error> {
        let size = len.max(1).next_multiple_of(self.with(|device| device.granularity())?.max(1));
        let pages = self.with(|device| device.create_pages(size))?;
        let span = self.map(pages, size)?;
        // SAFETY: the span owns the pages.
        let file = self.with(|device| unsafe { device.export_pages(pages) })?;
        rustix::io::fcntl_setfd(&file, FdFlags::CLOEXEC)
            .map_err(os_error("mark the descriptor"))?;
        Ok((span, Share::Descriptor { file, size }))
    }

    fn allocate_by_handle(self, len: usize) -> Result<(Span, Share), Error> {
        // A smaller allocation would share its block, and so its handle, with others.
        let span = self.allocate(len.max(1).next_multiple_of(2 << 20))?;
        let (handle, _) = self.export(span.as_ptr().expose_provenance(), span.len())?;
        Ok((span, Share::Ipc(handle)))
    }

    /// The handle of the allocation that holds these bytes, and their offset in it.
    pub fn export(
        self,
        address: usize,
        len: usize,
    ) -> Result<([u8; IPC_HANDLE_BYTES], usize), Error> {
        let (start, available) = self.with(|device| device.allocation_at(address))?;
        check_range(address - start, len, available)?;
        Ok((self.with(|device| device.export_ipc(start))?, address - start))
    }

    /// Of the allocation that holds `address`.
    pub fn allocation_size(self, address: usize) -> Result<usize, Error> {
        self.with(|device| device.allocation_at(address)).map(|(_, len)| len)
    }

    /// The whole of another process's allocation. Opening an IPC handle can take many seconds.
    pub fn import(self, share: &Share) -> Result<Span, Error> {
        match share {
            Share::Ipc(handle) => {
                let key = closing::key(handle);
                closing::wait_for(&key);
                let allocation =
                    self.adopt(self.with(|device| device.open_ipc(handle))?, Kind::Opened(key));
                let (start, len) = self.with(|device| device.allocation_at(allocation.start))?;
                let len = len - (allocation.start - start);
                allocation.span(len)
            }
            Share::Descriptor { file, size } => {
                let unit = self.with(|device| device.granularity())?;
                if *size == 0 || !size.is_multiple_of(unit) {
                    return Err(Error::NotGranular { size: *size, unit });
                }
                // The driver would map past the end of a dma-buf, which tells its true size.
                if let Ok(available @ 1..) = rustix::fs::seek(file, rustix::fs::SeekFrom::End(0)) {
                    check_range(0, *size, available as usize)?;
                }
                self.map(self.with(|device| device.import_pages(file.as_fd()))?, *size)
            }
        }
    }

    /// Takes over `pages`, whatever the outcome.
    fn map(self, pages: Raw, len: usize) -> Result<Span, Error> {
        // SAFETY: the pages are ours, and are mapped at an address reserved for them.
        let map = |device: &dyn Device| unsafe {
            let start = device.reserve(len)?;
            // HIP reports a mapping that failed only at the second call, and crashes in 6.2 if
            // that range is then unmapped.
            let mapped =
                device.map(start, len, pages).and_then(|()| device.allow_access(start, len));
            mapped.map(|()| start).inspect_err(|_| _ = device.unreserve(start, len))
        };
        // SAFETY: nothing else will release them.
        let give_up =
            |_: &Error| self.release(move |device| unsafe { device.release_pages(pages) });
        self.adopt(self.with(map).inspect_err(give_up)?, Kind::Mapped { pages, len }).span(len)
    }

    fn adopt(self, start: Raw, kind: Kind) -> Allocation {
        Allocation { gpu: self, start, kind, dependents: Dependents::default() }
    }
}

impl Allocation {
    fn span(self, len: usize) -> Result<Span, Error> {
        let start = NonNull::new(pointer(self.start)).ok_or(Error::OutOfMemory(len))?;
        // SAFETY: the driver gave `len` bytes there, which the allocation owns.
        Ok(unsafe { Span::from_raw(start, len, Arc::new(self)) })
    }
}
