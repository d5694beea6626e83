//! Frames from a socket, and every decoder of what they hold.

use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use flatbuffers::WIPOffset;
use pillion_memory::device::parse_pci;

use super::{Parser, accepted};
use crate::{
    Body, Builder, DType, Fill, Frame, ModelInfo, Receiver, Stats, Violation, body, device, error,
    limits, sender, shape, strings, wire,
};

pub const STREAM: Parser = Parser { check: stream, seeds: stream_seeds };
pub const MESSAGE: Parser = Parser { check: message, seeds: message_seeds };
pub const BYTE_STRINGS: Parser =
    Parser { check: byte_strings, seeds: || vec![b"\x02\0\0\0\0\x02\0\0\0ab".to_vec()] };

/// Less than a socket holds, so that a write never blocks.
const LARGEST_WRITE: usize = 32 << 10;

pub fn frame_of(body: impl FnOnce(&mut Builder) -> Body) -> Vec<u8> {
    let builder = &mut Builder::new();
    let Body(body_type, body) = body(builder);
    let returned = Some(builder.create_vector(&[wire::Extent::new(1, 2, 3)]));
    let args = wire::MessageArgs { id: 1, body_type, body: Some(body), more: true, returned };
    let message = wire::Message::create(builder, &args);
    wire::finish_size_prefixed_message_buffer(builder, message);
    builder.finished_data().to_vec()
}

/// How a stream is cut into writes changes nothing.
fn stream(input: &[u8]) -> bool {
    let Some((&cuts, bytes)) = input.split_first() else { return false };
    let outcome = |piece| {
        let mut ids = Vec::new();
        let end = receive(bytes, piece, false, |frame| ids.push(frame.message.id()));
        (ids, end.map_err(|violation| violation.to_string()))
    };
    let whole = outcome(LARGEST_WRITE);
    let piece = bytes.len() / (2 + usize::from(cuts % 32));
    assert_eq!(whole, outcome(piece.clamp(1, LARGEST_WRITE)));
    whole.1.is_ok()
}

/// One frame less its size, after a byte that says whether a descriptor comes with it.
fn message(input: &[u8]) -> bool {
    let Some((&first, bytes)) = input.split_first() else { return false };
    let (frame, has_descriptor) =
        ([&(bytes.len() as u32).to_le_bytes(), bytes].concat(), first > 0);
    let mut count = 0;
    let end = receive(&frame, LARGEST_WRITE, has_descriptor, |frame| {
        assert_eq!(frame.descriptor.is_some(), has_descriptor);
        decode(frame);
        count += 1;
    });
    assert_eq!(count, usize::from(end.is_ok()));
    accepted(end.map_err(|violation| error!(InvalidRequest, "{violation}"))).is_some()
}

fn receive(
    bytes: &[u8],
    piece: usize,
    has_descriptor: bool,
    mut take: impl FnMut(Frame<'_>),
) -> Result<(), Violation> {
    let (mut near, far) = UnixStream::pair().unwrap();
    let mut receiver = Receiver::default();
    let mut drain = || loop {
        let fill = receiver.fill(far.as_fd())?;
        while let Some(frame) = receiver.next_frame()? {
            take(frame);
        }
        if fill != Fill::Partial {
            return Ok(());
        }
    };
    for (index, piece) in bytes.chunks(piece).enumerate() {
        let descriptor = (has_descriptor && index == 0).then(|| near.as_fd());
        let written = sender::write(near.as_fd(), piece, descriptor).unwrap();
        near.write_all(&piece[written..]).unwrap();
        drain()?;
    }
    near.shutdown(std::net::Shutdown::Write).unwrap();
    drain()
}

fn decode(Frame { message, descriptor, .. }: Frame<'_>) {
    // Printing visits every field, which the verifier has promised to lie inside the frame.
    assert!(format!("{message:?}").starts_with("Message"));
    if let Some(info) = message.body_as_model_info().map(|info| info.decode()) {
        let frame = frame_of(|builder| wire::ModelInfo::encode(builder, &info));
        assert_eq!(root(&frame).body_as_model_info().unwrap().decode(), info);
    } else if let Some(error) = message.body_as_failure().map(|failure| failure.decode()) {
        assert!(!error.message().contains(char::is_control));
        assert!(error.message().len() <= limits::ERROR_MESSAGE_BYTES);
        let frame = frame_of(|builder| wire::Failure::encode(builder, &error));
        assert_eq!(root(&frame).body_as_failure().unwrap().decode(), error);
    } else if let Some(infer) = message.body_as_infer() {
        infer.inputs().iter().flatten().for_each(check_tensor);
    } else if let Some(reply) = message.body_as_infer_reply() {
        reply.outputs().iter().flatten().for_each(check_tensor);
        reply.stats().iter().for_each(|stats| check_stats(stats.decode()));
    } else if let Some(region) = message.body_as_register_region() {
        check_share(region.memory_as_ipc_memory(), region.memory_as_virtual_memory(), descriptor);
    } else if let Some(region) = message.body_as_allocated_region() {
        check_share(region.memory_as_ipc_memory(), region.memory_as_virtual_memory(), descriptor);
    } else if let Some(request) = message.body_as_allocate_region() {
        accepted(request.device().decode()).iter().for_each(check_address);
    }
}

fn root(frame: &[u8]) -> wire::Message<'_> {
    wire::size_prefixed_root_as_message(frame).unwrap()
}

fn check_tensor(tensor: wire::Tensor<'_>) {
    let Some(dtype) = tensor.dtype().decode() else { return };
    assert_eq!(wire::DType::encode(dtype), tensor.dtype());
    let axes = shape::decode(tensor.shape());
    let Some(size) = accepted(shape::checked_size(dtype, &axes)) else { return };
    let elements = axes.iter().map(|&axis| axis as u128).product::<u128>();
    assert_eq!(size.map(|size| size as u128), dtype.size().map(|size| size as u128 * elements));
    assert!(axes.len() <= limits::RANK && size <= Some(limits::TENSOR_BYTES));
    let len = tensor.data().map_or(0, |data| data.len());
    let fits = accepted(shape::check_len(dtype, &axes, len)).is_some();
    assert_eq!(fits, size.is_none_or(|size| size == len));
}

fn check_stats(mut stats: Stats) {
    assert!([stats.queue_us, stats.compute_us].iter().all(|time| time.is_finite() && *time >= 0.0));
    // Times are rounded on the way.
    (stats.queue_us, stats.compute_us) = (0.0, 0.0);
    let frame = frame_of(|builder| reply(builder, &stats));
    assert_eq!(root(&frame).body_as_infer_reply().unwrap().stats().unwrap().decode(), stats);
}

fn check_share(
    ipc: Option<wire::IpcMemory<'_>>,
    virtual_memory: Option<wire::VirtualMemory<'_>>,
    descriptor: Option<OwnedFd>,
) {
    if let Some((address, _)) = accepted(device::decode_share(ipc, virtual_memory, descriptor)) {
        check_address(&address);
    }
}

fn check_address(address: &device::Address) {
    assert_eq!(parse_pci(&address.pci).as_ref(), Some(&address.pci));
}

fn byte_strings(input: &[u8]) -> bool {
    let Some((&count, encoded)) = input.split_first() else { return false };
    let Some(split) = accepted(strings::split(encoded, count.into())) else { return false };
    let mut again = Vec::new();
    split.iter().for_each(|string| strings::push(&mut again, string).unwrap());
    assert_eq!((split.len(), &again[..]), (count.into(), encoded));
    true
}

fn stream_seeds() -> Vec<Vec<u8>> {
    let frames = plain_frames();
    frames.windows(3).map(|frames| [&[3], &frames.concat()[..]].concat()).collect()
}

fn message_seeds() -> Vec<Vec<u8>> {
    let virtual_memory = frame_of(|builder| {
        let args = wire::VirtualMemoryArgs { device: Some(gpu(builder)), size: 4096 };
        let memory = Some(wire::VirtualMemory::create(builder, &args).as_union_value());
        let memory_type = wire::Memory::VirtualMemory;
        body!(builder, AllocatedRegion, AllocatedRegionArgs { memory_type, memory })
    });
    let grant = frame_of(|it| body!(it, GrantRegion, GrantRegionArgs { region: 1, size: 64 }));
    let plain = plain_frames().into_iter().map(|frame| (0, frame));
    let all = plain.chain([(1, virtual_memory), (1, grant)]);
    all.map(|(has_descriptor, frame)| [&[has_descriptor], &frame[4..]].concat()).collect()
}

/// Those that carry no descriptor.
fn plain_frames() -> Vec<Vec<u8>> {
    let (shape, names) = (Some(vec![-1, 3]), vec!["N".into(), String::new()]);
    let spec = wire::TensorSpec::describe("x".into(), Some(DType::Float32), shape, names);
    let info = ModelInfo {
        inputs: vec![spec.clone()],
        outputs: vec![spec],
        max_batch: Some(8),
        notes: vec!["a note".into()],
        metadata: vec![("key".into(), "value".into())],
        ..ModelInfo::default()
    };
    let stats = Stats { batch_size: 2, queue_us: 1.5, device: Some(1), ..Stats::default() };
    vec![
        frame_of(|builder| wire::ModelInfo::encode(builder, &info)),
        frame_of(|builder| wire::Failure::encode(builder, &error!(NotFound, "no such model"))),
        frame_of(|builder| reply(builder, &stats)),
        frame_of(|builder| {
            let (model, inputs) = (Some(builder.create_string("model")), tensor(builder));
            let inputs = Some(builder.create_vector(&[inputs]));
            body!(builder, Infer, InferArgs { model, inputs, priority: 1, ..Default::default() })
        }),
        frame_of(|builder| {
            let path = Some(builder.create_string("/model.onnx"));
            body!(builder, Load, LoadArgs { path, settings: path, ..Default::default() })
        }),
        frame_of(|builder| {
            let device = Some(gpu(builder));
            body!(builder, AllocateRegion, AllocateRegionArgs { region: 1, device, size: 64 })
        }),
        frame_of(|builder| {
            let handle = Some(builder.create_vector(&[7_u8; 64]));
            let args = wire::IpcMemoryArgs { device: Some(gpu(builder)), handle };
            let memory = Some(wire::IpcMemory::create(builder, &args).as_union_value());
            let memory_type = wire::Memory::IpcMemory;
            body!(
                builder,
                RegisterRegion,
                RegisterRegionArgs { region: 1, memory_type, memory, offset: 8, size: 64 }
            )
        }),
    ]
}

fn reply(builder: &mut Builder, stats: &Stats) -> Body {
    let (output, stats) = (tensor(builder), Some(wire::Stats::encode(builder, stats)));
    let outputs = Some(builder.create_vector(&[output]));
    body!(builder, InferReply, InferReplyArgs { outputs, stats, steps: None })
}

fn tensor(builder: &mut Builder) -> WIPOffset<wire::Tensor<'static>> {
    let args = wire::TensorArgs {
        name: Some(builder.create_string("x")),
        dtype: wire::DType::Int16,
        shape: Some(shape::encode(builder, &[1, 2])),
        extent: None,
        data: Some(builder.create_vector(&[1_u8, 0, 2, 0])),
    };
    wire::Tensor::create(builder, &args)
}

fn gpu(builder: &mut Builder) -> WIPOffset<wire::Device<'static>> {
    let pci_address = Some(builder.create_string("0000:03:00.0"));
    wire::Device::create(builder, &wire::DeviceArgs { api: wire::DeviceApi::Cuda, pci_address })
}
