//! Every handle of the header is one type here, so one of the wrong kind is seen without harm.

use std::sync::{Arc, Mutex, MutexGuard, TryLockError};

use pillion::raw::{error, fail};
use pillion::{Client, ConnectOptions, Error, Result};

use crate::arguments::{give, is_null};
use crate::batch::Lent;
use crate::model::Model;
use crate::offer::Offer;
use crate::pending::Pending;
use crate::prepared::Prepared;
use crate::provider::Provider;
use crate::region::Region;
use crate::request::Request;
use crate::result::Answer;
use crate::sanitizer;
use crate::status::{guard, pillion_status};
use crate::stream::Stream;
use crate::tensor::Tensor;

pub trait Kind: Sized {
    const NAME: &str;
    fn wrap(self) -> Handle;
    fn inside(handle: &Handle) -> Option<&Self>;
}

macro_rules! handles {
    ($($name:ident: $variant:ident($inner:ty),)*) => {
        pub enum Handle {
            $($variant($inner),)*
        }

        impl Handle {
            fn name(&self) -> &'static str {
                match self {
                    $(Self::$variant(_) => <$inner>::NAME,)*
                }
            }
        }

        $(
            pub type $name = Handle;

            impl Kind for $inner {
                const NAME: &str = stringify!($name);

                fn wrap(self) -> Handle {
                    Handle::$variant(self)
                }

                fn inside(handle: &Handle) -> Option<&Self> {
                    if let Handle::$variant(inner) = handle { Some(inner) } else { None }
                }
            }
        )*
    };
}

handles! {
    pillion_connect_options: Options(Mutex<ConnectOptions>),
    pillion_client: Client(Client),
    pillion_model: Model(Model),
    pillion_tensor: Tensor(Arc<Tensor>),
    pillion_region: Region(Arc<Region>),
    pillion_request: Request(Mutex<Request>),
    pillion_sequence: Sequence(pillion::Sequence),
    pillion_prepared: Prepared(Prepared),
    pillion_pending: Pending(Pending),
    pillion_stream: Stream(Stream),
    pillion_result: Answer(Answer),
    pillion_offer: Offer(Mutex<Offer>),
    pillion_provider: Provider(Box<Provider>),
    pillion_batch: Batch(Mutex<Option<Lent>>),
}

pub fn get<T: Kind>(handle: Option<&Handle>) -> Result<&T> {
    handle.and_then(T::inside).ok_or_else(|| mismatch(T::NAME, handle))
}

#[cold]
fn mismatch(expected: &str, handle: Option<&Handle>) -> Error {
    match handle {
        Some(handle) => error!(InvalidRequest, "expected a {expected}, got a {}", handle.name()),
        None => is_null(expected),
    }
}

/// For a handle that serves one thread at a time. It never blocks, so a `fork` cannot hang it.
pub fn claim<T>(handle: Option<&Handle>) -> Result<MutexGuard<'_, T>>
where
    Mutex<T>: Kind,
{
    match get::<Mutex<T>>(handle)?.try_lock() {
        Ok(claimed) => Ok(claimed),
        Err(TryLockError::Poisoned(poisoned)) => Ok(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => {
            let name = Mutex::<T>::NAME;
            fail!(InvalidRequest, "another thread is using this {name}; give each its own")
        }
    }
}

/// The body of an exported function that changes what a handle holds.
pub fn change<T>(
    handle: Option<&Handle>,
    apply: impl FnOnce(&mut T) -> Result<()>,
) -> pillion_status
where
    Mutex<T>: Kind,
{
    guard(|| apply(&mut *claim(handle)?))
}

pub fn create<T: Kind>(
    out: Option<&mut *mut Handle>,
    make: impl FnOnce() -> Result<T>,
) -> Result<()> {
    give(out, || make().map(boxed))
}

pub fn boxed<T: Kind>(inner: T) -> *mut Handle {
    Box::into_raw(Box::new(inner.wrap()))
}

pub fn free(handle: Option<Box<Handle>>) {
    guard(|| {
        sanitizer::memory_returned();
        drop(handle);
        Ok(())
    });
}
