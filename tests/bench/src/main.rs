//! The cases of `make bench` that are in Rust. tests/bench/report/run.py runs them with the rest.

mod batching;
mod clients;
mod compare;
mod crowd;
mod figures;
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

use anyhow::Context;

type Case = (&'static str, fn() -> anyhow::Result<()>);

const CASES: [Case; 21] = [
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
    let names = CASES.map(|(name, _)| name);
    anyhow::ensure!(!wanted.is_empty(), "expected some of the cases {names:?}");
    let find = |name: &String| {
        let case = CASES.iter().find(|(case, _)| case == name);
        case.with_context(|| format!("no case {name:?}; there are {names:?}"))
    };
    let cases = wanted.iter().map(find).collect::<anyhow::Result<Vec<_>>>()?;
    cases.into_iter().try_for_each(|(_, run)| run())
}
