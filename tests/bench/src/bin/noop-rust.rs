//! The Rust contender of `clients.rs`. With the argument `in-flight` it keeps 8 prepared calls in
//! flight. It uses only the client's public names, so that it builds in earlier commits too.

use std::collections::VecDeque;
use std::io;
use std::time::Instant;

use anyhow::Result;
use pillion::{Client, Pending};

const IN_FLIGHT: usize = 8;
/// Their answers come in bursts, so this many are timed together and count as one of the mean time.
const BURST: usize = 2 * IN_FLIGHT;

fn main() -> Result<()> {
    let client = Client::connect()?;
    let (model, input) = (client.model("noop")?, client.tensor(&[1, 4], &[1_f32; 4])?.freeze());
    let request = || model.request().input("input", &input);
    match std::env::args().nth(1).as_deref() {
        None => serve(1, || request().infer().map(drop)),
        Some("prepared") => {
            let mut call = request().prepare()?;
            serve(1, || call.run().map(drop))
        }
        Some(_) => {
            let calls = (0..IN_FLIGHT).map(|_| request().prepare());
            let (mut calls, mut pending) = (calls.collect::<Result<Vec<_>, _>>()?, VecDeque::new());
            serve(BURST, || {
                for at in 0..BURST {
                    pending.push_back(calls[at % IN_FLIGHT].submit()?);
                    if pending.len() == IN_FLIGHT {
                        pending.pop_front().map(Pending::wait).transpose()?;
                    }
                }
                Ok(())
            })
        }
    }
}

/// `work` makes that many calls.
fn serve(calls: usize, mut work: impl FnMut() -> pillion::Result<()>) -> Result<()> {
    for line in io::stdin().lines() {
        let mut time = |_| {
            let started = Instant::now();
            work().map(|()| started.elapsed().as_nanos() / calls as u128)
        };
        let times = (0..line?.parse::<usize>()?).map(&mut time).collect::<Result<Vec<_>, _>>()?;
        println!("{}", times.iter().map(u128::to_string).collect::<Vec<_>>().join(" "));
    }
    Ok(())
}
