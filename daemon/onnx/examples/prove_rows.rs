//! Prints what the proof makes of each ONNX file that is named on a line of standard input.

use std::error::Error;
use std::{fs, io};

use pillion_onnx::rows::{self, Conditions, Doubt};
use pillion_tensor::signature::BatchAxis;

fn main() -> Result<(), Box<dyn Error>> {
    for path in io::stdin().lines() {
        match pillion_onnx::read(fs::read(path?)?.into()).map(|facts| rows::prove(&facts)) {
            Ok(Ok(Conditions { equal_axes, batch_axes })) => {
                let axis = |it: &BatchAxis| it.get().map_or("-".into(), |it| it.to_string());
                let axes: Vec<_> = batch_axes.iter().map(axis).collect();
                println!("proven {equal_axes:?} along {}", axes.join(" "));
            }
            Ok(Err(Doubt::Mixes(why))) => println!("mixes {why}"),
            Ok(Err(Doubt::Unproven(why) | Doubt::Fails(why))) => println!("unproven {why}"),
            Err(error) => println!("refused {:?}", error.message()),
        }
    }
    Ok(())
}
