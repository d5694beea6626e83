//! One thread's working memory, which steady requests use again and again.

use pillion_memory::Span;
use pillion_memory::device::Gpu;
use pillion_protocol::Result;

use super::working_memory::Block;
use super::{Layout, Tensor, memory_error};

/// A larger buffer is given back after each use.
const KEPT_BYTES: usize = 256 << 20;
/// A larger one on the host is shared with other threads, and goes when they are idle.
const KEPT_HOST_BYTES: usize = 2 << 20;

/// A buffer is free again once no span of it is left. It holds what its last user left.
#[derive(Default)]
pub struct Pool(Vec<(Place, Span)>);

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Host,
    Pinned(Gpu),
    Device(Gpu),
}

impl Pool {
    /// On `gpu`, or else on the host.
    pub fn take(&mut self, gpu: Option<Gpu>, len: usize) -> Result<Span> {
        match gpu {
            None if len > KEPT_HOST_BYTES => Block::span(len),
            _ => self.find(gpu.map_or(Place::Host, Place::Device), len),
        }
    }

    /// Host memory that `gpu` can copy from and to.
    pub fn take_pinned(&mut self, gpu: Gpu, len: usize) -> Result<Span> {
        self.find(Place::Pinned(gpu), len)
    }

    pub fn tensor(&mut self, gpu: Option<Gpu>, layout: Layout) -> Result<Tensor> {
        Ok(Tensor { data: self.take(gpu, layout.size()?)?, layout })
    }

    /// Gives back the free buffers beyond so many bytes of them.
    pub fn trim(&mut self, most: usize) {
        let mut free = 0;
        self.0.retain_mut(|(_, span)| {
            !span.is_sole() || {
                free += span.len();
                free <= most
            }
        });
    }

    fn find(&mut self, place: Place, len: usize) -> Result<Span> {
        let buffers = self.0.iter_mut().enumerate();
        let free = buffers.filter_map(|(at, (other, span))| {
            (*other == place && span.is_sole()).then_some((at, span.len()))
        });
        let closest = free.min_by_key(|&(_, size)| (size < len, size.abs_diff(len)));
        if let Some((at, _)) = closest.filter(|&(_, size)| size >= len) {
            return self.0[at].1.slice(0, len).map_err(memory_error);
        }

        // Room to spare, since growing on a GPU is slow.
        let size = len.max(1).next_multiple_of((len.next_power_of_two() / 8).max(64 << 10));
        let span = match place {
            Place::Host => Span::private(size),
            Place::Pinned(gpu) => gpu.allocate_pinned(size),
            Place::Device(gpu) => gpu.allocate(size),
        };
        let span = span.map_err(memory_error)?;
        if size <= KEPT_BYTES {
            closest.map(|(outgrown, _)| self.0.swap_remove(outgrown));
            self.0.push((place, span.clone()));
        }
        span.slice(0, len).map_err(memory_error)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_is_used_again_only_when_free_and_is_replaced_when_outgrown() {
        let mut pool = Pool::default();
        let (first, second) = (pool.take(None, 100).unwrap(), pool.take(None, 100).unwrap());
        assert!(!first.overlaps(&second));
        let address = first.as_ptr();
        drop(first);
        assert_eq!(pool.take(None, 200).unwrap().as_ptr(), address);
        for len in (1..20).map(|step| step << 18) {
            assert_eq!(pool.take(None, len).unwrap().len(), len);
        }
        assert_eq!(pool.0.len(), 2);
    }
}
