//! Starts the tail of a model whose graph is cut.

use std::sync::Arc;

use pillion_engine::Options;
use pillion_protocol::Result;
use pillion_runtime::execute::{Devices, Engines, Instance, Label, Plan, Runner};
use pillion_runtime::tail::Tail;
use pillion_scheduler::Split;

use crate::backends::Engine;
use crate::files::Source;
use crate::inspect::Inspected;
use crate::options;

/// `None` if it is not cut. `body` is the label of its other half.
pub fn start(model: &Inspected, body: &Label, devices: &Arc<Devices>) -> Result<Option<Arc<Tail>>> {
    let Some((cut, whole)) = model.decision.cut.as_ref().zip(model.whole.clone()) else {
        return Ok(None);
    };
    // A batch's requests come to it all at once, so they run side by side.
    let options = Options { threads: 1, ..options::for_engine(&model.settings) };
    let model = Engine::CPU.load(&Source::Onnx(cut.tail.clone()), None, options)?;
    let plan = Plan {
        signature: Arc::new(model.signature().clone()),
        max_batch: None,
        conditions: None,
        split: Split::AtMaxBatch,
        has_fixed_rows: false,
        padding: None,
        is_provided: false,
    };
    let (name, max_wait, latency_target) = (body.name.clone(), None, None);
    let label = Label { name, max_wait, latency_target, threads: 1, is_elastic: true, ..*body };
    let instances = vec![Instance { model, gpu: None, graph_memory: None }];
    let runner = Runner::start(Engines { instances, ..Engines::default() }, plan, label, devices)?;
    Ok(Some(Tail::new(whole, runner, devices)))
}
