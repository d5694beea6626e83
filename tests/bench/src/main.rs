//! `make bench`: each figure is a ratio to a floor or a peer in the same run.
//! docs/performance.md gives the method.

mod batching;
mod clients;
mod compare;
mod crowd;
mod fleet;
mod gpu;
mod idle;
mod in_process;
mod joining;
mod neighbours;
mod pipeline;
mod plot;
mod processes;
mod restart;
mod round_trip;
mod sharing;
mod triton;

type Case = (&'static str, fn() -> anyhow::Result<()>);

const CASES: [Case; 22] = [
    ("noop", round_trip::run),
    ("baseline", clients::against_baseline),
    ("triton", triton::run),
    ("pipeline", pipeline::run),
    ("many", processes::many),
    ("clients", clients::run),
    ("python", clients::python_calls),
    ("c-api", clients::c_api),
    ("minilm", in_process::minilm),
    ("resnet", in_process::resnet),
    ("sum", in_process::sum),
    ("sessions", processes::sessions),
    ("alone", processes::alone),
    ("load", processes::load),
    ("batching", batching::run),
    ("joining", joining::run),
    ("flood", sharing::flood),
    ("weights", sharing::weights),
    ("cameras", sharing::cameras),
    ("restart", restart::run),
    ("crowd", crowd::run),
    ("idle", idle::run),
];

fn main() -> anyhow::Result<()> {
    let wanted: Vec<String> = std::env::args().skip(1).collect();
    if wanted == [round_trip::ECHO] {
        return round_trip::echo();
    }
    match &wanted[..] {
        [flag, role @ ..] if flag == neighbours::NEIGHBOUR => return neighbours::play(role),
        [flag, role @ ..] if flag == fleet::MEMBER => return fleet::serve(role),
        [flag] if flag == pipeline::PROVIDERS => return pipeline::provide(),
        [flag, role @ ..] if flag == gpu::member::MEMBER => return gpu::member::serve(role),
        // It cannot share a process with the other cases, which load another ONNX Runtime.
        [case, rest @ ..] if case == "gpu" => return gpu::run(rest),
        _ => {}
    }
    if let Some(unknown) = wanted.iter().find(|name| CASES.iter().all(|(case, _)| case != name)) {
        anyhow::bail!("no case {unknown:?}; there are {:?}", CASES.map(|(name, _)| name));
    }
    let mut cases = CASES
        .iter()
        .filter(|(name, _)| wanted.is_empty() || wanted.iter().any(|wanted| wanted == name));
    cases.try_for_each(|(_, run)| run())
}

fn verdict(is_met: bool) -> &'static str {
    if is_met { "met" } else { "MISSED" }
}

/// Empty without a target.
fn at_most(figure: f64, target: Option<f64>, unit: &str) -> String {
    let judge = |most| format!("  at most {most}{unit}: {}", verdict(figure <= most));
    target.map(judge).unwrap_or_default()
}
