//! Starts the chains of one instance on a GPU, as replays where it can.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use pillion_engine::replay::{Borrowed, Candidate, Captured, Choice, Graphs, Shapes};
use pillion_engine::{Context, can_bind};
use pillion_gpu::Stream;
use pillion_memory::device::Gpu;
use pillion_protocol::{Error, Replay, Result};
use pillion_tensor::{Layout, Tensor, memory_error};

use super::chain::{Chain, Report, Workspace};
use super::gather::{asked_outputs, offer};
use super::geometry::{Geometry, share_of_input};
use super::instance::Instance;
use super::plan::Plan;
use super::route::Dispatch;
use super::worker::Part;
use crate::observe::ReplayStatus;

/// Shared by the GPU's loop, which only replays, and the instance's own threads.
pub struct Launcher {
    gpu: Gpu,
    plan: Arc<Plan>,
    /// An engine can keep it for ever, so the loop never waits for it.
    graphs: Mutex<Graphs>,
    status: Mutex<ReplayStatus>,
}

/// A batch, and how it is to run.
pub struct Batch<'a> {
    pub parts: &'a mut Vec<Part>,
    pub dispatch: &'a Dispatch,
    pub report: Report,
}

#[allow(clippy::large_enum_variant)]
pub enum Launched {
    /// With a run to capture, once nobody waits for that.
    Chain(Chain, Option<Candidate>),
    /// Its graph turned out to be of no use, and nothing of the batch is running.
    TryAgain,
}

impl Launcher {
    pub fn new(instance: &Instance, gpu: Gpu, plan: &Arc<Plan>) -> Arc<Self> {
        let graphs = Graphs::new(instance.model.clone(), instance.graph_memory);
        let status =
            Mutex::new(ReplayStatus { reason: graphs.summary().reason, ..ReplayStatus::default() });
        Arc::new(Self { gpu, plan: plan.clone(), graphs: Mutex::new(graphs), status })
    }

    pub fn status(&self) -> ReplayStatus {
        self.status.lock().clone()
    }

    /// For the loop. `None` if the batch needs an engine, and then it is left as it was. `lane` is
    /// given the stream that the batch would best stay on. After an error, its copies may still be
    /// in that lane.
    pub fn replay(
        &self,
        workspace: &mut Workspace,
        batch: Batch<'_>,
        lane: impl FnOnce(Option<&Arc<Stream>>) -> Arc<Stream>,
    ) -> Option<Result<Chain, pillion_gpu::Signal>> {
        let graphs = &mut *self.graphs.try_lock()?;
        let Choice::Replay(captured) = self.choose(graphs, &batch) else { return None };
        let lane = lane(graphs.busy_stream(&captured));
        let chain = self.run_graph(graphs, workspace, batch, &captured, &lane, None);
        Some(chain.map_err(|_| {
            workspace.clear();
            let signal = lane.signal();
            graphs.note_end(signal.mark());
            signal
        }))
    }

    /// For the instance's own thread, on the stream of its `context`. After an error, nothing of the
    /// batch is running.
    pub fn launch(
        &self,
        workspace: &mut Workspace,
        batch: Batch<'_>,
        context: &mut dyn Context,
        stream: &Arc<Stream>,
    ) -> Result<Launched> {
        let graphs = &mut *self.graphs.lock();
        let choice = self.choose(graphs, &batch);
        let is_proven = matches!(choice, Choice::Replay(_));
        let launched = match choice {
            Choice::Plain(why, candidate) => {
                self.run_plainly(graphs, workspace, batch, (context, stream), why, candidate)
            }
            Choice::Replay(captured) | Choice::Check(captured) => {
                let engine = (!is_proven).then_some(context);
                match self.run_graph(graphs, workspace, batch, &captured, stream, engine) {
                    Ok(chain) => Ok(Launched::Chain(chain, None)),
                    Err(_) if !captured.is_valid() => Ok(Launched::TryAgain),
                    Err(error) => Err(error),
                }
            }
        };
        self.status.lock().note_graphs(graphs.summary());
        if !matches!(launched, Ok(Launched::Chain(..))) {
            workspace.clear();
            stream.wait().map_err(memory_error)?;
        }
        launched
    }

    pub fn capture(&self, context: &mut dyn Context, candidate: &Candidate) {
        let graphs = &mut *self.graphs.lock();
        graphs.capture(context, candidate);
        self.status.lock().note_graphs(graphs.summary());
    }

    fn choose(&self, graphs: &mut Graphs, Batch { parts, dispatch, .. }: &Batch<'_>) -> Choice {
        let geometry = Geometry::new(&self.plan, parts, dispatch.size);
        let (inputs, outputs) = (geometry.layouts(parts), asked_outputs(parts));
        let shapes = Shapes { inputs, outputs: outputs.clone() };
        graphs.choose(shapes, Instant::now(), |results| {
            self.borrow(geometry, &parts[0], &outputs, results)
        })
    }

    /// The tensors that gathering will leave where they lie.
    fn borrow(
        &self,
        geometry: Geometry<'_>,
        part: &Part,
        outputs: &[usize],
        results: &[Layout],
    ) -> Borrowed {
        let (request, memory) = (&part.request, Some(self.gpu));
        let input = |index| geometry.keeps(index).then(|| share_of_input(part, index).ok())?;
        let output = |(&index, layout): (&usize, &Layout)| {
            let at = request.outputs.iter().position(|asked| asked.index == index);
            let offer = offer(part, at.filter(|_| geometry.is_in_place())?, memory, || {
                Some(layout.clone())
            });
            offer.filter(|offer| offer.layout == *layout)
        };
        let tensors =
            (0..request.inputs.len()).map(input).chain(outputs.iter().zip(results).map(output));
        tensors.map(|tensor: Option<Tensor>| tensor.filter(|it| can_bind(memory, it))).collect()
    }

    fn run_graph(
        &self,
        graphs: &mut Graphs,
        workspace: &mut Workspace,
        Batch { parts, dispatch, report }: Batch<'_>,
        captured: &Arc<Captured>,
        stream: &Arc<Stream>,
        engine: Option<&mut dyn Context>,
    ) -> Result<Chain, Error> {
        let replay = if engine.is_some() { Replay::Pending } else { Replay::Replayed };
        let run = graphs.replay(captured, stream, engine, |context| {
            workspace.start(&self.plan, context, parts, dispatch)
        })?;
        let report = Report { replay: Some(replay), ..report };
        let chain =
            workspace.detach(stream, parts, (report, run.start), dispatch, Some(captured.clone()));
        Ok(self.note(graphs, chain, replay))
    }

    fn run_plainly(
        &self,
        graphs: &mut Graphs,
        workspace: &mut Workspace,
        Batch { parts, dispatch, report }: Batch<'_>,
        (context, stream): (&mut dyn Context, &Arc<Stream>),
        why: Replay,
        candidate: Option<Candidate>,
    ) -> Result<Launched> {
        let inputs = Geometry::new(&self.plan, parts, dispatch.size).layouts(parts);
        let run = graphs.run_plainly(&inputs, stream, || {
            workspace.start(&self.plan, context, parts, dispatch)
        })?;
        let due =
            candidate.and_then(|candidate| graphs.count(candidate, workspace.outputs(), run.end));
        let report = Report { replay: Some(why), ..report };
        let chain = workspace.detach(stream, parts, (report, run.start), dispatch, None);
        Ok(Launched::Chain(self.note(graphs, chain, why), due))
    }

    fn note(&self, graphs: &mut Graphs, chain: Chain, replay: Replay) -> Chain {
        graphs.note_end(chain.signal.mark());
        self.status.lock().note_batch(replay);
        chain
    }
}
