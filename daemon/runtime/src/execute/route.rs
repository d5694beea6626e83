//! What runs a batch when its model's own engine cannot do so as planned.

use pillion_memory::device::Gpu;
use pillion_protocol::{Fallback, Result, fail};
use pillion_tensor::Layout;

use super::geometry::{Geometry, Size, count_rows};
use super::instance::FallbackEngines;
use super::plan::Plan;
use super::worker::Part;
use crate::programs::{Lease, ProgramTable};

pub enum Route {
    Run(Dispatch),
    /// The best program at hand takes only this many rows at a time.
    Split(usize),
}

/// The shapes and the program that a batch runs with.
pub struct Dispatch {
    pub size: Size,
    pub fallback: Option<Fallback>,
    pub program: Option<Lease>,
}

/// For a batch that needs no fallback. It has no missing program compiled.
pub fn planned(
    plan: &Plan,
    fallbacks: &FallbackEngines,
    parts: &[Part],
    gpu: Gpu,
) -> Option<Dispatch> {
    let is_regular = |part: &Part| part.request.too_large().is_none() && !part.request.has_failed();
    if !parts.iter().all(is_regular) || (plan.has_fixed_rows && parts[0].rows.is_none()) {
        return None;
    }
    let Some(programs) = &fallbacks.programs else {
        return Some(Dispatch {
            size: size_on(Some(gpu), plan, parts),
            fallback: None,
            program: None,
        });
    };
    let size = Size::bucket(plan, parts);
    let program = programs.find(&Geometry::new(plan, parts, size).layouts(parts))?;
    let dispatch = Dispatch { size, fallback: None, program: Some(program) };
    programs.obstacle_on(Some(gpu)).is_none().then_some(dispatch)
}

/// For an engine that takes any shape. A GPU goes by buckets all the same, since each shape needs
/// its own graph and its convolutions' plans, unless that would cost a lone call its zero copies.
fn size_on(gpu: Option<Gpu>, plan: &Plan, parts: &[Part]) -> Size {
    match parts {
        _ if gpu.is_none() || plan.is_provided => Size::least(plan, parts),
        [lone] if lone.request.gpu() == gpu => Size::least(plan, parts),
        _ => Size::bucket(plan, parts),
    }
}

pub fn choose(
    plan: &Plan,
    fallbacks: &FallbackEngines,
    parts: &[Part],
    gpu: Option<Gpu>,
) -> Result<Route> {
    let run = |size, fallback, program| Ok(Route::Run(Dispatch { size, fallback, program }));
    let on_cpu = || run(Size::least(plan, parts), Some(Fallback::Cpu), None);
    if plan.has_fixed_rows && parts[0].rows.is_none() {
        let most = plan.fewest_rows();
        fail!(
            InvalidRequest,
            "all inputs must have the same number of rows, at most {most}, and hold no strings"
        );
    }
    if let Some(why) = parts[0].request.too_large() {
        if fallbacks.cpu.is_none() {
            fail!(
                InvalidRequest,
                "{why}; set exact_integers = false to accept rounding, or run it on the CPU"
            );
        }
        return on_cpu();
    }
    let Some(programs) = &fallbacks.programs else {
        return run(size_on(gpu, plan, parts), None, None);
    };
    let bucket = Size::bucket(plan, parts);
    let own = programs.take(&Geometry::new(plan, parts, bucket).layouts(parts));
    let is_allowed = own.is_err() && programs.fallbacks.are_allowed;
    let other = is_allowed.then(|| other_bucket(plan, programs, parts)).flatten();
    // Only after the look-ups, since a GPU is left out just before the first program is added.
    if let Some(obstacle) = programs.obstacle_on(gpu) {
        return if fallbacks.cpu.is_some() { on_cpu() } else { Err(obstacle) };
    }
    let missing = match own {
        Ok(program) => return run(bucket, None, Some(program)),
        Err(missing) => missing,
    };
    match other {
        Some((size, _)) if runs(parts, size) > 1 => Ok(Route::Split(size.rows)),
        Some((size, program)) => run(size, Some(Fallback::Bucket), Some(program)),
        None if fallbacks.cpu.is_some() => on_cpu(),
        None => Err(missing),
    }
}

/// The program that needs the fewest runs, and of those the smallest.
fn other_bucket(plan: &Plan, programs: &ProgramTable, parts: &[Part]) -> Option<(Size, Lease)> {
    let least = Size::least(plan, parts);
    let size_of = |inputs: &[Layout]| {
        let padding = least.lengths.and(plan.padding.as_ref());
        let lengths = padding.and_then(|padding| padding.buckets_of(inputs));
        let size = Size { rows: plan.signature.rows(inputs).unwrap_or(1), lengths };
        let layouts = || Geometry::new(plan, parts, size).layouts(parts);
        (size.holds_lengths_of(least) && layouts()[..] == *inputs).then_some(size)
    };
    let cost = |inputs: &[Layout]| {
        Some((runs(parts, size_of(inputs)?), inputs.iter().map(Layout::elements).sum::<usize>()))
    };
    let program = programs.cheapest(cost)?;
    Some((size_of(&program.inputs)?, program))
}

fn runs(parts: &[Part], size: Size) -> usize {
    if parts[0].rows.is_some() { count_rows(parts).div_ceil(size.rows).max(1) } else { 1 }
}

/// The same rows, in batches of at most `most`.
pub fn split(parts: &[Part], most: usize) -> Vec<Vec<Part>> {
    let (mut batches, mut room) = (Vec::new(), 0);
    for Part { request, rows } in parts {
        let mut rows = rows.clone().unwrap_or_default();
        while !rows.is_empty() {
            if room == 0 {
                batches.push(Vec::new());
                room = most;
            }
            let piece = rows.start..rows.end.min(rows.start + room);
            (rows.start, room) = (piece.end, room - piece.len());
            batches.last_mut().into_iter().for_each(|batch| {
                batch.push(Part { request: request.clone(), rows: Some(piece.clone()) })
            });
        }
    }
    batches
}
