//! Tensors from and to other libraries.

use std::borrow::Cow;
use std::ptr::NonNull;
use std::sync::Arc;

use pillion::raw::dlpack::{DLManagedTensorVersioned, Described, READ_ONLY};
use pillion::{Client, Result, raw};

use crate::arguments::{array, give, required};
use crate::handle::{create, get, pillion_client, pillion_tensor};
use crate::sanitizer;
use crate::status::{guard, pillion_status};
use crate::tensor::{Memory, Tensor};

/// Another library's tensor, whose deleter is called when this is dropped.
pub struct Imported {
    pub described: Described,
    pub is_read_only: bool,
    managed: NonNull<DLManagedTensorVersioned>,
}

// SAFETY: the header says that the deleter may be called on any thread.
unsafe impl Send for Imported {}
// SAFETY: nothing is written through a shared reference.
unsafe impl Sync for Imported {}

impl Imported {
    /// The elements of a tensor that the daemon cannot see, in row-major order.
    pub fn bytes(&self) -> Result<Cow<'_, [u8]>> {
        let Described { pointer, dtype, shape, strides, .. } = &self.described;
        // SAFETY: its producer keeps it readable until the deleter is called. One on a GPU comes
        // here only if it is empty.
        unsafe {
            match strides {
                None => array(*pointer, raw::size_of(*dtype, shape)?, "data").map(Cow::Borrowed),
                Some(_) => self.described.pack().map(Cow::Owned),
            }
        }
    }
}

impl Drop for Imported {
    fn drop(&mut self) {
        // SAFETY: it was given to us, and is not used again.
        unsafe { DLManagedTensorVersioned::delete(self.managed.as_ptr()) }
    }
}

/// Keeps a tensor for another library.
struct Exported {
    _tensor: Arc<Tensor>,
}

impl Drop for Exported {
    fn drop(&mut self) {
        sanitizer::memory_returned();
    }
}

/// # Safety
/// `managed` must be live.
unsafe fn import(
    client: &Client,
    managed: NonNull<DLManagedTensorVersioned>,
) -> Result<Arc<Tensor>> {
    // SAFETY: the caller's promise.
    let (described, is_read_only) =
        unsafe { DLManagedTensorVersioned::describe(managed.as_ptr()) }?;
    let view = match (&described.device, &described.strides) {
        (None, Some(_)) => None,
        _ => raw::locate(client, described.placement()?)?,
    };
    // Nothing fails from here on, so only a success takes the tensor from its caller.
    let imported = Arc::new(Imported { described, is_read_only, managed });
    let view = view.map(|view| raw::keep(view, imported.clone()));
    let Described { dtype, shape, device, .. } = &imported.described;
    Ok(Tensor::new(*dtype, shape, device.clone(), view, Memory::Imported(imported.clone())))
}

/// Another library's tensor. On a GPU it must be dense, and is used where it lies, or else copied
/// there at each call if the daemon cannot open it. On the host, a dense one in this client's
/// tensors or in a region from pillion_region_from_pointer is used where it lies. Any other, strided
/// or not, is copied each time that it is sent, and cannot take an output.
///
/// On success the library owns `managed`, and calls its deleter once the daemon is done with it.
/// That may be on any thread, and inside any call, so the deleter must not use the client. With
/// pillion_request_after_stream it may be inside the stream's callback, unless the program keeps
/// the tensor until it is not busy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pillion_tensor_from_dlpack(
    client: Option<&pillion_client>,
    managed: *mut DLManagedTensorVersioned,
    out: Option<&mut *mut pillion_tensor>,
) -> pillion_status {
    guard(|| {
        let (client, managed) = (get(client)?, required(NonNull::new(managed), "managed")?);
        // SAFETY: the header's rule for pointers.
        create(out, || unsafe { import(client, managed) })
    })
}

/// The same memory for another library, which keeps it until the deleter is called. It fails where
/// pillion_tensor_data does, and for byte strings.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_tensor_to_dlpack(
    tensor: Option<&pillion_tensor>,
    out: Option<&mut *mut DLManagedTensorVersioned>,
) -> pillion_status {
    guard(|| {
        let tensor = get::<Arc<Tensor>>(tensor)?;
        give(out, || {
            if let Memory::OnDevice(output) = &tensor.memory {
                output.note_use_in(None);
            }
            let owner = Exported { _tensor: tensor.clone() };
            let mut managed = DLManagedTensorVersioned::export(tensor.placement()?, owner)?;
            if tensor.is_read_only() {
                // SAFETY: it is new, and nobody else has it yet.
                unsafe { managed.as_mut() }.flags = READ_ONLY;
            }
            Ok(managed.as_ptr())
        })
    })
}
