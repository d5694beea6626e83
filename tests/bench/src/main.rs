//! `make bench`: each figure is a ratio to a floor or a peer in the same run.
//! docs/performance.md gives the method.

mod batching;
mod clients;
mod compare;
mod crowd;
mod gpu;
mod idle;
mod in_process;
mod neighbours;
mod restart;
mod round_trip;
mod sharing;

type Case = (&'static str, fn() -> anyhow::Result<()>);

const CASES: [Case; 11] = [
    ("noop", round_trip::run),
    ("clients", clients::run),
    ("minilm", in_process::minilm),
    ("sum", in_process::sum),
    ("batching", batching::run),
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
    if wanted == [clients::RUST_CLIENT] {
        return clients::rust_client();
    }
    if let [flag, role @ ..] = &wanted[..]
        && flag == neighbours::NEIGHBOUR
    {
        return neighbours::play(role);
    }
    // It cannot share a process with the others, which load another ONNX Runtime.
    if wanted == ["gpu"] {
        return gpu::run();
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
