//! The daemon's end of the socket to one provider, and the regions that it has made for it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pillion_memory::device::Gpu;
use pillion_memory::spin::{Cores, Spinner};
use pillion_memory::{Bump, Region, Span};
use pillion_protocol::channel::{Rooms, encode_tensor};
use pillion_protocol::device::Shared;
use pillion_protocol::{
    Body, Builder, DType, Envelope, Error, ErrorKind, Fill, Receiver, Result, Sender, body, error,
    fail, limits, shape, strings, wire,
};
use pillion_tensor::signature::{Port, Signature, find_port};
use pillion_tensor::{Few, Layout, Tensor, about, memory_error};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::Shutdown;

use crate::execute::CoresTaken;
use crate::quota::{Account, Claim, Resource};

const REGIONS: usize = 64;

pub struct Channel {
    pub pid: u32,
    socket: OwnedFd,
    sender: Mutex<Sender>,
    /// Held from a task's start until its reply.
    state: Mutex<State>,
    spinner: Mutex<Spinner>,
    signature: Arc<Signature>,
    pub gpu: Option<Gpu>,
    run_timeout: Duration,
    account: Arc<Account>,
    _connection: Claim,
}

#[derive(Default)]
struct State {
    receiver: Receiver,
    rooms: Rooms,
    /// For inputs: on the host, and on the GPU.
    bumps: [Bump; 2],
    /// Whether the provider goes on using the last task's inputs.
    keeps_inputs: bool,
    /// Of tasks and regions alike.
    last_id: u64,
    loss: Option<Loss>,
}

/// How a provider went.
#[derive(Clone, Debug, PartialEq)]
pub enum Loss {
    Withdrew,
    Died,
    Hung,
    /// It broke the protocol in this way.
    Misbehaved(String),
}

pub enum Reply {
    /// In the signature's order. They stay as they are until the next task.
    Outputs(Vec<Tensor>),
    /// The stream has no further part.
    End,
    Failed(Error),
    /// The provider went while it had the task.
    Lost(Error),
    /// It had gone before.
    NotStarted,
}

/// Which requests or which stream a task belongs to.
#[derive(Clone, Copy, Default)]
pub struct TaskInfo<'a> {
    pub rows: &'a [u64],
    pub parameters: &'a [Option<Arc<str>>],
    pub stream: u64,
    pub resumes: bool,
}

enum Event {
    Nothing,
    Keep,
    Reply(Reply),
    NeedRoom { id: u64, size: usize, on_device: bool },
}

impl Channel {
    /// With the provider's end.
    pub fn open(
        signature: &Arc<Signature>,
        gpu: Option<Gpu>,
        run_timeout: Duration,
        pid: u32,
        account: &Arc<Account>,
    ) -> Result<(Self, OwnedFd)> {
        let _connection = account.claim(Resource::Connections, 1)?;
        let (ours, theirs) = UnixStream::pair()
            .map_err(|cause| error!(Overloaded, "cannot make a channel: {cause}"))?;
        let (socket, signature, account) = (ours.into(), signature.clone(), account.clone());
        let (sender, state) = Default::default();
        let spinner = Mutex::new(Spinner::for_slow_peers(Cores::available()));
        let channel = Self {
            pid,
            socket,
            sender,
            state,
            spinner,
            signature,
            gpu,
            run_timeout,
            account,
            _connection,
        };
        Ok((channel, theirs.into()))
    }

    /// For an input of the next task.
    pub fn make_room(&self, on_device: bool, len: usize) -> Result<Span> {
        let state = &mut *self.state.lock();
        loop {
            match state.bumps[usize::from(on_device)].take(len) {
                Ok(span) => return Ok(span),
                Err(size) => {
                    let (region, span) = self.add_region(state, 0, size, on_device)?;
                    state.bumps[usize::from(on_device)].add(region, span);
                }
            }
        }
    }

    /// Takes back the room for inputs, once the last task's outputs have been copied.
    pub fn release_inputs(&self) {
        let State { rooms, bumps, keeps_inputs, .. } = &mut *self.state.lock();
        let mut spent: Few<_> = bumps.iter_mut().flat_map(Bump::reset).collect();
        if std::mem::take(keeps_inputs) {
            spent.extend(bumps.iter_mut().filter_map(Bump::pop).map(|(region, _)| region));
        }
        for region in spent {
            rooms.0.remove(&region);
            self.notify(|builder| body!(builder, ReleaseRegion, ReleaseRegionArgs { region }));
        }
    }

    /// Blocks until the provider has answered, or has timed out. `inputs` must lie in its room.
    pub fn run(&self, inputs: &[Tensor], info: TaskInfo<'_>) -> Reply {
        let TaskInfo { rows, parameters, stream, resumes } = info;
        let state = &mut *self.state.lock();
        let locate = |Tensor { data, .. }: &Tensor| {
            state.rooms.locate(data.as_ptr(), data.len(), data.gpu())
        };
        let Some(extents) = inputs.iter().map(locate).collect::<Option<Few<_>>>() else {
            state
                .loss
                .get_or_insert(Loss::Misbehaved("it released a region of the daemon's".into()));
            return Reply::NotStarted;
        };
        state.last_id += 1;
        let (id, deadline) = (state.last_id, Instant::now() + self.run_timeout);
        let task = |builder: &mut Builder| {
            let encode = |((port, input), extent): ((&Port, &Tensor), &wire::Extent)| {
                encode_tensor(builder, &port.name, input.layout.dtype, &input.layout.shape, extent)
            };
            let inputs: Few<_> =
                self.signature.inputs.iter().zip(inputs).zip(&extents).map(encode).collect();
            let inputs = Some(builder.create_vector(&inputs));
            let rows = (!rows.is_empty()).then(|| builder.create_vector(rows));
            let parameters = parameters.iter().map(|it| it.as_deref().unwrap_or("{}"));
            let parameters: Vec<_> = parameters.map(|it| builder.create_string(it)).collect();
            let parameters = (!parameters.is_empty()).then(|| builder.create_vector(&parameters));
            body!(builder, Task, TaskArgs { inputs, stream, resumes, rows, parameters })
        };
        if state.loss.is_some() || self.send(Envelope::new(id), task).is_err() {
            return Reply::NotStarted;
        }
        let loss = match self.await_reply(state, id, deadline) {
            Ok(reply) => return reply,
            Err(loss) => state.loss.insert(loss),
        };
        Reply::Lost(match loss {
            Loss::Withdrew => return Reply::NotStarted,
            Loss::Died => error!(Unavailable, "its provider ended while it had the request"),
            Loss::Hung => error!(
                Unavailable,
                "its provider took longer than its `run_timeout` of {}",
                humantime::format_duration(self.run_timeout)
            ),
            Loss::Misbehaved(how) => error!(Unavailable, "its provider broke the protocol: {how}"),
        })
    }

    /// Sends a message that has no reply. Any thread may, and none blocks.
    pub fn notify(&self, body: impl FnOnce(&mut Builder) -> Body) {
        let _ = self.send(Envelope::default(), body);
    }

    /// For one that has hung up or timed out. Gives how it went.
    pub fn close(&self) -> Loss {
        let state = &mut *self.state.lock();
        let _ = rustix::net::shutdown(&self.socket, Shutdown::Both);
        let known = state.loss.take();
        // It may have sent `Unload` before it hung up.
        let loss =
            known.or_else(|| self.await_reply(state, 0, Instant::now() + self.run_timeout).err());
        state.loss.insert(loss.unwrap_or(Loss::Died)).clone()
    }

    fn await_reply(&self, state: &mut State, task: u64, deadline: Instant) -> Result<Reply, Loss> {
        let broken = |cause: pillion_protocol::Violation| Loss::Misbehaved(cause.to_string());
        loop {
            while let Some(frame) = state.receiver.next_frame().map_err(broken)? {
                match self.decode(frame.message, task, &mut state.rooms)? {
                    Event::Reply(reply) => return Ok(reply),
                    Event::NeedRoom { id, size, on_device } => {
                        if let Err(error) = self.add_region(state, id, size, on_device) {
                            let _ = self
                                .send(Envelope::new(id), |it| wire::Failure::encode(it, &error));
                        }
                    }
                    Event::Keep => state.keeps_inputs = true,
                    Event::Nothing => {}
                }
            }
            let mut sender = self.sender.lock();
            let is_waiting =
                sender.flush(self.socket.as_fd()).is_ok() && sender.backlog_bytes() > 0;
            drop(sender);
            let events = if is_waiting { PollFlags::IN | PollFlags::OUT } else { PollFlags::IN };
            let left = deadline.checked_duration_since(Instant::now()).ok_or(Loss::Hung)?;
            self.await_socket(events, left);
            if state.receiver.fill(self.socket.as_fd()).is_ok_and(|fill| fill != Fill::Closed) {
                continue;
            }
            return Err(Loss::Died);
        }
    }

    /// Spins first while there is a core to spare, since a brief task takes less than a wake-up.
    fn await_socket(&self, events: PollFlags, timeout: Duration) {
        let poll = |timeout: Duration| {
            let timeout = Timespec::try_from(timeout).ok();
            rustix::event::poll(&mut [PollFd::new(&self.socket, events)], timeout.as_ref()) != Ok(0)
        };
        let mut spinner = self.spinner.lock();
        let core = spinner.is_worthwhile().then(|| CoresTaken::if_spare(1)).flatten();
        if !core.is_some_and(|_core| spinner.spin(|_| poll(Duration::ZERO))) {
            poll(timeout);
        }
    }

    fn decode(
        &self,
        message: wire::Message<'_>,
        task: u64,
        rooms: &mut Rooms,
    ) -> Result<Event, Loss> {
        if let Some(release) = message.body_as_release_region() {
            rooms.0.remove(&release.region());
            return Ok(Event::Nothing);
        } else if message.body_as_unload().is_some() {
            return Err(Loss::Withdrew);
        } else if task == 0 || message.body_type().variant_name().is_none() {
            return Ok(Event::Nothing);
        } else if message.body_as_keep().is_some() {
            return Ok(Event::Keep);
        } else if let Some(need) = message.body_as_need_room() {
            let (size, on_device) = (shape::to_usize(need.size()), need.on_device());
            return Ok(Event::NeedRoom { id: message.id(), size, on_device });
        }
        let reply = match (message.body_as_infer_reply(), message.body_as_failure()) {
            _ if message.id() != task => {
                return Err(Loss::Misbehaved("a reply answers no task".into()));
            }
            (Some(reply), _) => self.outputs(reply, rooms).map_or_else(
                |error| Reply::Failed(error!(ModelError, "its provider: {}", error.message())),
                Reply::Outputs,
            ),
            (_, Some(failure)) => Reply::Failed(match failure.decode() {
                error if error.kind() == ErrorKind::InvalidRequest => error,
                // Any other kind would be taken for an error in the caller's own request.
                error => Error::new(ErrorKind::ModelError, error.message()),
            }),
            _ => Reply::End,
        };
        Ok(Event::Reply(reply))
    }

    fn outputs(&self, reply: wire::InferReply<'_>, rooms: &Rooms) -> Result<Vec<Tensor>> {
        let ports = &self.signature.outputs;
        let mut outputs = vec![None; ports.len()];
        for (at, output) in reply.outputs().iter().flatten().enumerate() {
            let index = find_port(ports, "output", output.name(), at)?;
            let tensor = check_output(&ports[index], output, rooms);
            outputs[index] =
                Some(tensor.map_err(|it| about(format_args!("output {:?}", output.name()), it))?);
        }
        let given = |(output, port): (Option<Tensor>, &Port)| {
            output.ok_or_else(|| error!(ModelError, "output {} is missing", port.spec()))
        };
        outputs.into_iter().zip(ports).map(given).collect()
    }

    /// The provider hears of it under `id`.
    fn add_region(
        &self,
        state: &mut State,
        id: u64,
        size: usize,
        on_device: bool,
    ) -> Result<(u64, Span)> {
        if state.rooms.0.len() >= REGIONS || size > limits::REGION_BYTES {
            let bytes = limits::REGION_BYTES;
            fail!(Overloaded, "a provider has at most {REGIONS} regions, of {bytes} bytes each");
        }
        let kind = if on_device { Resource::DeviceBytes } else { Resource::HeldBytes };
        let holding = self.account.hold(&[(kind, size)]).map_err(|it| about("its provider", it))?;
        state.last_id += 1;
        let region = state.last_id;
        let announce = |descriptor: Option<BorrowedFd<'_>>, memory: &dyn Fn(&mut Builder) -> _| {
            // If it has gone, the next task finds that out.
            let _ = self.send(Envelope { descriptor, ..Envelope::new(id) }, |builder| {
                let ((memory_type, memory), size) = (memory(builder), size as u64);
                let memory = Some(memory);
                body!(
                    builder,
                    RegisterRegion,
                    RegisterRegionArgs { region, memory_type, memory, offset: 0, size }
                )
            });
        };
        let span = if on_device {
            let gpu = self.gpu.ok_or_else(|| error!(ModelError, "the offer names no GPU"))?;
            let (span, share) = gpu.allocate_shared(size).map_err(memory_error)?;
            let shared = Shared::of(&share);
            announce(shared.descriptor(), &|builder| shared.encode(builder, gpu));
            span
        } else {
            let (file, span) = Region::create(size).map_err(memory_error)?;
            announce(Some(file.as_fd()), &|builder| {
                let sealed = wire::SealedMemory::create(builder, &wire::SealedMemoryArgs {});
                (wire::Memory::SealedMemory, sealed.as_union_value())
            });
            span
        };
        let span = span.guarded_by(holding);
        state.rooms.0.insert(region, span.clone());
        Ok((region, span))
    }

    fn send(
        &self,
        envelope: Envelope<'_>,
        body: impl FnOnce(&mut Builder) -> Body,
    ) -> io::Result<()> {
        let mut sender = self.sender.lock();
        if sender.backlog_bytes() > limits::FRAME_BYTES {
            // It has stopped reading.
            rustix::net::shutdown(&self.socket, Shutdown::Both)?;
        }
        sender.flush(self.socket.as_fd())?;
        sender.send(self.socket.as_fd(), envelope, body)
    }
}

fn check_output(port: &Port, output: wire::Tensor<'_>, rooms: &Rooms) -> Result<Tensor> {
    let (dtype, shape, mut data) = rooms.resolve(output)?;
    let layout = Layout { dtype, shape };
    port.check(&layout)?;
    if dtype == DType::Bytes {
        // The provider could change a length after it has been checked.
        data = data.to_private().map_err(memory_error)?;
        strings::split(&data.to_vec(), layout.elements())?;
    }
    Ok(Tensor { layout, data })
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for Channel {
    /// Unless it was closed, and so tells the provider to offer again.
    fn drop(&mut self) {
        let unloaded = error!(NotFound, "the model has been unloaded or replaced");
        self.notify(|builder| wire::Failure::encode(builder, &unloaded));
    }
}
