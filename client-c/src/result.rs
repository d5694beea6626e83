//! A model's answer, and how it was served.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr;
use std::sync::{Arc, OnceLock};

use pillion::raw::{self, error, fail};
use pillion::{Response, Result, Stats, StepStats};

use crate::arguments::{Text, c_string, give, item, offer, text};
use crate::dtype::DTypeNumber;
use crate::handle::{boxed, create, free, get, pillion_result, pillion_tensor};
use crate::status::{guard, pillion_status};
use crate::tensor::Tensor;

/// A figure of how a call was served.
#[repr(C)]
#[derive(Clone, Copy)]
#[allow(clippy::enum_variant_names, reason = "they are C's names")]
pub enum pillion_stat {
    /// Rows in its batch, from all clients.
    StatBatchSize = 1,
    /// Tensor bytes that the library and the daemon copied for it.
    StatBytesCopied = 2,
    /// Microseconds from its arrival until an engine took it.
    StatQueueUs = 3,
    /// Microseconds that the engine spent on its batches.
    StatComputeUs = 4,
    /// The GPU that ran it, by its number in `pillion status`, or -1 for the CPU.
    StatDevice = 5,
}

/// A `pillion_stat` from C, which may hold any number.
#[repr(transparent)]
pub struct StatNumber(c_int);

/// What an answer needs to know of its request.
#[derive(Clone)]
pub struct Sent {
    /// One for each output that was asked for by name.
    pub places: Vec<Option<Arc<Tensor>>>,
    /// By this layer, beyond what the Rust client counts.
    pub bytes_copied: usize,
}

pub struct Answer {
    outputs: Vec<(CString, Arc<Tensor>)>,
    stats: Stats,
    reasons: OnceLock<Reasons>,
    steps: Vec<Step>,
}

/// The names in its stats, for C.
struct Reasons {
    batch: CString,
    fallback: Option<CString>,
    replay: Option<CString>,
}

struct Step {
    name: CString,
    runs: u32,
    stats: Stats,
}

impl Answer {
    pub fn new(mut response: Response, sent: &Sent) -> Result<Self> {
        let mut stats = *response.stats();
        stats.bytes_copied += sent.bytes_copied as u64;
        let step = |step: &StepStats| Step {
            name: c_string(&step.name),
            runs: step.runs,
            stats: step.stats,
        };
        let steps = response.steps().iter().map(step).collect();
        let (mut outputs, on_device) = (Vec::new(), raw::take_device_outputs(&mut response));
        for (index, (name, tensor)) in raw::outputs(&response).iter().enumerate() {
            let tensor = match on_device.iter().find(|(at, _)| *at == index) {
                Some((_, tensor)) => Some(Tensor::on_device(tensor.clone())),
                None => tensor.clone().map(Tensor::own).or_else(|| sent.places.get(index)?.clone()),
            };
            let lost = || error!(Unavailable, "output {name:?} came with no memory");
            outputs.push((c_string(name), tensor.ok_or_else(lost)?));
        }
        Ok(Self { outputs, stats, reasons: OnceLock::new(), steps })
    }

    fn output(&self, name: &str) -> Result<&Arc<Tensor>> {
        match self.outputs.iter().find(|(known, _)| known.as_bytes() == name.as_bytes()) {
            Some((_, tensor)) => Ok(tensor),
            None => {
                let names: Vec<_> = self.outputs.iter().map(|(name, _)| name).collect();
                fail!(InvalidRequest, "the result has no output {name:?}; it has {names:?}")
            }
        }
    }

    fn reasons(&self) -> &Reasons {
        self.reasons.get_or_init(|| Reasons {
            batch: c_string(self.stats.batch_reason.name()),
            fallback: self.stats.fallback.map(|it| c_string(it.name())),
            replay: self.stats.replay.map(|it| c_string(it.name())),
        })
    }

    fn stat(&self, StatNumber(number): StatNumber) -> Result<f64> {
        let stats = &self.stats;
        let figures = [
            (pillion_stat::StatBatchSize, stats.batch_size.into()),
            (pillion_stat::StatBytesCopied, stats.bytes_copied as f64),
            (pillion_stat::StatQueueUs, stats.queue_us),
            (pillion_stat::StatComputeUs, stats.compute_us),
            (pillion_stat::StatDevice, stats.device.map_or(-1.0, f64::from)),
        ];
        match figures.into_iter().find(|&(stat, _)| stat as c_int == number) {
            Some((_, figure)) => Ok(figure),
            None => fail!(InvalidRequest, "expected a pillion_stat from 1 to 5, got {number}"),
        }
    }
}

/// An output's elements, and how many there are. It fails unless they are numbers of type `dtype`
/// on the host.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_result_data(
    result: Option<&pillion_result>,
    name: Option<&Text>,
    dtype: DTypeNumber,
    data: Option<&mut *const c_void>,
    count: Option<&mut usize>,
) -> pillion_status {
    guard(|| {
        let (name, dtype) = (text(name, "name")?, dtype.decode()?);
        let output = get::<Answer>(result)?.output(name)?.placement()?;
        if output.dtype != dtype {
            fail!(InvalidRequest, "asked for {dtype}, but output {name:?} holds {}", output.dtype);
        }
        if output.device.is_some() || dtype.size().is_none() {
            fail!(
                InvalidRequest,
                "output {name:?} is byte strings or lies on a GPU; use pillion_result_tensor"
            );
        }
        offer(data, output.pointer.cast_const().cast());
        offer(count, output.shape.iter().product());
        Ok(())
    })
}

/// An output, with no copy. It can be another request's input.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_result_tensor(
    result: Option<&pillion_result>,
    name: Option<&Text>,
    out: Option<&mut *mut pillion_tensor>,
) -> pillion_status {
    guard(|| create(out, || get::<Answer>(result)?.output(text(name, "name")?).cloned()))
}

/// How many outputs it has.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_result_count(
    result: Option<&pillion_result>,
    out: Option<&mut usize>,
) -> pillion_status {
    guard(|| give(out, || Ok(get::<Answer>(result)?.outputs.len())))
}

/// One output's name. They are in the order asked for, else in the model's.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_result_name(
    result: Option<&pillion_result>,
    index: usize,
    out: Option<&mut *const c_char>,
) -> pillion_status {
    guard(|| give(out, || Ok(item(&get::<Answer>(result)?.outputs, index, "outputs")?.0.as_ptr())))
}

/// One figure of how the call was served.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_result_stat(
    result: Option<&pillion_result>,
    stat: StatNumber,
    out: Option<&mut f64>,
) -> pillion_status {
    guard(|| give(out, || get::<Answer>(result)?.stat(stat)))
}

/// Why its batch left the queue, such as "idle" or "full"; and what served it because no program
/// was compiled yet, such as "cpu", or NULL.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_result_reasons(
    result: Option<&pillion_result>,
    batch_reason: Option<&mut *const c_char>,
    fallback: Option<&mut *const c_char>,
) -> pillion_status {
    guard(|| {
        let reasons = get::<Answer>(result)?.reasons();
        offer(batch_reason, reasons.batch.as_ptr());
        offer(fallback, reasons.fallback.as_deref().map_or(ptr::null(), CStr::as_ptr));
        Ok(())
    })
}

/// "replayed" if it ran on a GPU as a captured graph, or else why not, such as "pending". NULL if
/// nothing ran on a GPU.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_result_replay(
    result: Option<&pillion_result>,
    out: Option<&mut *const c_char>,
) -> pillion_status {
    guard(|| {
        give(out, || {
            let replay = &get::<Answer>(result)?.reasons().replay;
            Ok(replay.as_deref().map_or(ptr::null(), CStr::as_ptr))
        })
    })
}

/// How many steps it tells of: those of its pipeline, or 0 for any other model.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_result_step_count(
    result: Option<&pillion_result>,
    out: Option<&mut usize>,
) -> pillion_status {
    guard(|| give(out, || Ok(get::<Answer>(result)?.steps.len())))
}

/// One step's name, and how often it ran: 0 if it was skipped. `stats` is a new result with no
/// outputs, for pillion_result_stat, pillion_result_reasons and pillion_result_replay. Its times
/// and bytes are sums over the step's runs, and its batch is the largest.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_result_step(
    result: Option<&pillion_result>,
    index: usize,
    name: Option<&mut *const c_char>,
    runs: Option<&mut usize>,
    stats: Option<&mut *mut pillion_result>,
) -> pillion_status {
    guard(|| {
        let step = item(&get::<Answer>(result)?.steps, index, "steps")?;
        offer(name, step.name.as_ptr());
        offer(runs, step.runs as usize);
        if let Some(stats) = stats {
            let (outputs, reasons, steps) = Default::default();
            *stats = boxed(Answer { outputs, stats: step.stats, reasons, steps });
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn pillion_result_free(result: Option<Box<pillion_result>>) {
    free(result);
}
