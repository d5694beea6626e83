//! Prints what the proof makes of each ONNX file that is named on a line of standard input.

use std::error::Error;
use std::{fs, io};

use pillion_onnx::rows::{self, Doubt};

fn main() -> Result<(), Box<dyn Error>> {
    for path in io::stdin().lines() {
        match pillion_onnx::read(fs::read(path?)?.into()).map(|facts| rows::prove(&facts)) {
            Ok(Ok(conditions)) => println!("proven {:?}", conditions.equal_axes),
            Ok(Err(Doubt::Mixes(why))) => println!("mixes {why}"),
            Ok(Err(Doubt::Unproven(why))) => println!("unproven {why}"),
            Err(error) => println!("refused {:?}", error.message()),
        }
    }
    Ok(())
}
