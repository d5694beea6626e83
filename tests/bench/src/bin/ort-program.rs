//! An ordinary program on the crate `ort`, which knows nothing of pillion. It gives a model a
//! `float[1, 4]`, and a larger one, and prints the answers. With `time` after the model, it is a contender of
//! `clients.rs`.

use std::time::Instant;
use std::{env, io};

use anyhow::{Context, Result};
use ort::session::Session;
use ort::value::Tensor;

fn main() -> Result<()> {
    let model = env::args_os().nth(1).context("expected a model")?;
    let environment = ort::init().with_telemetry(false).build()?;
    let mut session = Session::builder(&environment)?.commit_from_file(model)?;
    let x = Tensor::from_array(([1, 4], vec![1_f32, 2., 3., 4.]))?;
    if env::args().nth(2).is_none_or(|mode| mode != "time") {
        println!("{:?} {:?}", session.inputs()[0].dtype(), session.outputs()[0].dtype());
        println!("{:?}", session.run(ort::inputs![&x])?[0].try_extract_tensor::<f32>()?);
        let large = Tensor::from_array(([1, 2000], vec![5_f32; 2000]))?;
        println!("{}", session.run(ort::inputs![large])?[0].try_extract_tensor::<f32>()?.1[1999]);
        return Ok(());
    }
    for line in io::stdin().lines() {
        let mut time = |_| {
            let started = Instant::now();
            session
                .run(ort::inputs![&x])
                .map(drop)
                .map(|()| started.elapsed().as_nanos().to_string())
        };
        let times = (0..line?.parse::<usize>()?).map(&mut time).collect::<Result<Vec<_>, _>>()?;
        println!("{}", times.join(" "));
    }
    Ok(())
}
