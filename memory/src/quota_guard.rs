//! Memory that is counted against someone for as long as it is mapped.

use std::ptr::NonNull;
use std::sync::Arc;

use crate::device::{Dependents, Gpu};
use crate::{Backing, Span};

/// It is dropped after the last span of its memory.
pub trait QuotaGuard: Send + Sync + 'static {
    fn may_pin(&self, len: usize) -> bool;
}

struct Guarded<S> {
    whole: Span,
    guard: S,
}

impl Span {
    pub fn guarded_by(self, guard: impl QuotaGuard) -> Span {
        let (start, len) = (NonNull::new(self.as_ptr()).unwrap_or(NonNull::dangling()), self.len());
        // SAFETY: these are the bytes of a span, which the new backing holds.
        unsafe { Span::from_raw(start, len, Arc::new(Guarded { whole: self, guard })) }
    }
}

impl<S: QuotaGuard> Backing for Guarded<S> {
    fn is_intact(&self) -> bool {
        self.whole.is_intact()
    }

    fn gpu(&self) -> Option<Gpu> {
        self.whole.gpu()
    }

    fn dependents(&self) -> Option<&Dependents> {
        self.whole.dependents()
    }

    fn is_sealed(&self) -> bool {
        self.whole.is_sealed()
    }

    fn pin(self: Arc<Self>, gpu: Gpu) -> bool {
        let Self { whole, guard } = &*self;
        (!whole.would_pin() || guard.may_pin(whole.len())) && whole.pin(gpu)
    }
}
