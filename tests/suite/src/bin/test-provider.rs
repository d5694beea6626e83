//! A provider in a process of its own. It offers the name in its argument, and answers each row
//! with twice its value and this process's id. Some values make it misbehave.

use std::time::Duration;

use pillion::{Client, DType, Offer};

fn main() -> pillion::Result<()> {
    let name = std::env::args().nth(1).unwrap();
    let offer = Offer::new()
        .input("x", DType::Float32, &[-1, 1])
        .output("y", DType::Float32, &[-1, 1])
        .output("pid", DType::UInt32, &[-1])
        .max_batch(4)
        .set("run_timeout", format!("{:?}", std::env::var("RUN_TIMEOUT").unwrap_or("2m".into())));
    Client::connect()?.provide(&name, &offer)?.serve(|batch| {
        let x = batch.input::<f32>("x")?;
        if x.contains(&f32::INFINITY) {
            std::thread::sleep(Duration::MAX);
        }
        std::thread::sleep(Duration::from_micros(200));
        let y = batch.output::<f32>("y", &[x.len(), 1])?;
        y.iter_mut().zip(x).for_each(|(y, x)| *y = 2. * x);
        batch.output::<u32>("pid", &[x.len()])?.fill(std::process::id());
        Ok(())
    })
}
