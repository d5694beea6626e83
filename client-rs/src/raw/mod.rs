//! What the C and Python libraries need beyond the Rust API: tensors by address, whose rules are
//! checked at run time. It changes without notice.

mod copier;
pub mod dlpack;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod locate;
mod mapped_file;
mod opened;
mod strides;

use std::sync::OnceLock;
use std::time::Duration;

use pillion_memory::device::Api;
use pillion_protocol::shape;
pub use pillion_protocol::{error, fail, limits, strings};

pub use self::copier::Copier;
pub(crate) use self::locate::Directory;
pub use self::locate::{
    Listing, Placement, is_in_a_tensor, keep, locate, locate_strided, register,
};
use crate::errors::device_error;
pub use crate::live_buffers::ForkEpoch;
use crate::{
    AnyTensor, Batch, BatchTensor, Client, ConnectOptions, DType, Device, DeviceTensor, Model,
    Pending, Prepared, Request, Response, Result, Sequence, Stream, View,
};

/// Every type, in the order of the wire's numbers from 1.
pub const DTYPES: [DType; 14] = {
    use DType::*;
    [
        Bool, UInt8, UInt16, UInt32, UInt64, Int8, Int16, Int32, Int64, Float16, BFloat16, Float32,
        Float64, Bytes,
    ]
};

/// The same model, for requests that a crash has interrupted once.
pub fn resending(model: &Model) -> Model {
    let mut resending = model.clone();
    resending.is_resent = true;
    resending
}

/// The bytes that a tensor of numbers takes.
pub fn size_of(dtype: DType, shape: &[usize]) -> Result<usize> {
    shape::checked_size(dtype, shape)?
        .ok_or_else(|| error!(InvalidRequest, "byte strings have no fixed size"))
}

/// Makes it a call from a Triton `model.py`, with these parameters as a JSON object.
pub fn as_in_triton<'a>(mut request: Request<'a>, parameters: &'a str) -> Request<'a> {
    request.triton_parameters = Some(parameters);
    request
}

/// A tensor in shared memory, to be written through [`pointer`].
pub fn allocate(client: &Client, dtype: DType, shape: &[usize]) -> Result<AnyTensor> {
    Ok(AnyTensor {
        dtype,
        shape: shape.into(),
        buffer: client.link.allocate(size_of(dtype, shape)?)?,
    })
}

/// Valid while the tensor or a clone lives.
pub fn pointer(tensor: &AnyTensor) -> *mut u8 {
    tensor.buffer.span.as_ptr()
}

pub fn byte_len(tensor: &AnyTensor) -> usize {
    tensor.buffer.span.len()
}

/// A tensor as an input or a destination. `None` unless `client` shares its memory.
pub fn view(client: &Client, tensor: &AnyTensor) -> Option<View> {
    locate::view_in(client, tensor.buffer.clone(), 0, tensor.dtype, &tensor.shape)
}

/// Every output in order, with `None` for those that went to a view.
pub fn outputs(response: &Response) -> &[(String, Option<AnyTensor>)] {
    response.all()
}

/// Takes those that stayed on a GPU, each with its index among the [`outputs`].
pub fn take_device_outputs(response: &mut Response) -> Vec<(usize, DeviceTensor)> {
    response.take_on_device()
}

pub fn device_view(tensor: &DeviceTensor) -> View {
    tensor.view()
}

/// Fills the whole tensor, and waits for that.
pub fn write(tensor: &DeviceTensor, bytes: &[u8]) -> Result<()> {
    tensor.write(bytes)
}

/// [`Pending::wait`] for one that other threads may be waiting for too. It gives the answer once.
pub fn take(pending: &Pending) -> Result<Response> {
    pending.take()
}

/// [`Pending::cancel`] for a caller that will never see an answer that is here already.
pub fn revoke(pending: &Pending) {
    pending.0.revoke();
}

/// For an answer that cannot be handed over: its sequence must not go on as if it had been.
pub fn undo(response: &Response) {
    response.undo.as_ref().and_then(|undo| undo.apply());
}

/// A sequence as a model whose requests are that sequence's.
pub fn model_of(sequence: Sequence) -> Model {
    sequence.0
}

/// [`Sequence::close`] for what [`model_of`] gave. It does nothing for any other model.
pub fn close_sequence(model: &Model) {
    Sequence(model.clone()).close();
}

/// [`Prepared::run`] for one that other threads may be running too. Its outputs must be views.
pub fn run(prepared: &Prepared) -> Result<Response> {
    prepared.send(true)?.wait()
}

/// Likewise for [`Prepared::submit`].
pub fn submit(prepared: &Prepared) -> Result<Pending> {
    prepared.send(false)
}

/// The next item of a stream that other threads may be reading too.
pub fn next_part(stream: &Stream) -> Result<Option<Response>> {
    stream.next_part()
}

/// An output of any type of number, to be written in place. It starts as zeros.
pub fn output(
    batch: &Batch<'_>,
    name: &str,
    dtype: DType,
    shape: &[usize],
    on_device: bool,
) -> Result<BatchTensor> {
    batch.add_output(name, dtype, shape, on_device)
}

/// Likewise with an earlier caller's answer in it, for a copy that writes all of it or fails the batch.
pub fn output_to_fill(
    batch: &Batch<'_>,
    name: &str,
    dtype: DType,
    shape: &[usize],
    on_device: bool,
) -> Result<BatchTensor> {
    batch.output_to_fill(name, dtype, shape, on_device)
}

/// Zeroed memory that [`give`] can make an output, unless the function keeps too much of that.
pub fn room(
    batch: &Batch<'_>,
    dtype: DType,
    shape: &[usize],
    on_device: bool,
) -> Result<BatchTensor> {
    batch.room(dtype, shape, on_device)
}

/// Makes a tensor an output with no copy, and gives true, if it lies in a [`room`] or an input.
pub fn give(
    batch: &Batch<'_>,
    name: &str,
    dtype: DType,
    shape: &[usize],
    start: *const u8,
    on_device: bool,
) -> Result<bool> {
    batch.give(name, dtype, shape, start, size_of(dtype, shape)?, on_device)
}

/// As if it had been loaded with no name.
pub fn pin(mut model: Model) -> Model {
    model.is_pinned = true;
    model
}

/// For a caller that loads it again by itself: frees what was kept for that.
pub fn forget_source(model: &Model) {
    if let Some(link) = model.claim.link() {
        link.outbox.lock().inventory.forget_source(model.claim.id);
    }
}

/// Waits this long for a daemon that was lost, whatever the timeout for the first connection.
pub fn with_reconnect_timeout(
    mut options: ConnectOptions,
    reconnect_timeout: Duration,
) -> ConnectOptions {
    options.reconnect_timeout = Some(reconnect_timeout);
    options
}

pub fn client_of(model: &Model) -> Client {
    Client { link: model.link.clone() }
}

/// Fails once it is closed, and in a child of `fork`.
pub fn check_open(client: &Client) -> Result<()> {
    client.link.check_open()
}

/// Has every wait in this process ask `is_interrupted` now and then, and fail if it says so.
pub fn interrupt_waits_with(is_interrupted: fn() -> bool) {
    crate::link::IS_INTERRUPTED.get_or_init(|| is_interrupted);
}

/// Such as `hip:0`, which [`Device::open`] takes.
pub fn device_name(device: &Device) -> String {
    let description = device.0.description();
    format!("{}:{}", description.api.name(), description.ordinal)
}

/// The GPU whose memory holds `address`, whoever made it.
pub fn device_at(address: usize) -> Result<Device> {
    // Looking for a driver that is not installed is slow.
    static FIRST_FOUND: OnceLock<Api> = OnceLock::new();
    let mut apis = FIRST_FOUND.get().into_iter().chain(&[Api::Cuda, Api::Hip]);
    let Some(gpu) = apis.find_map(|api| api.gpu_at(address)) else {
        fail!(InvalidRequest, "no GPU has memory at {address:#x}");
    };
    FIRST_FOUND.get_or_init(|| gpu.description().api);
    Ok(Device(gpu))
}

/// Makes later work in `stream` wait for the work that is now in `other`.
///
/// # Safety
/// Each must be a live stream of `device`, or 0 for its default one.
pub unsafe fn order_after(device: &Device, stream: usize, other: usize) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { device.0.order_after(stream, other) }.map_err(device_error)
}

/// Waits for all of this process's work on a GPU.
pub fn synchronize(device: &Device) -> Result<()> {
    device.0.wait_for_all().map_err(device_error)
}
