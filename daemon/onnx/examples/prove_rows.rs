//! Prints what the proof makes of each ONNX file that is named on a line of standard input.

use std::error::Error;
use std::{fs, io};

use bytes::Bytes;
use pillion_onnx::rows::{self, Doubt};

fn main() -> Result<(), Box<dyn Error>> {
    for path in io::stdin().lines() {
        let bytes = Bytes::from(fs::read(path?)?);
        match pillion_onnx::read(bytes.clone()).map(|facts| rows::prove(bytes, &facts.signature)) {
            Ok(Ok(conditions)) => println!("proven {:?}", conditions.equal_axes),
            Ok(Err(Doubt::Mixes(why))) => println!("mixes {why}"),
            Ok(Err(Doubt::Unproven(why))) => println!("unproven {why}"),
            Err(error) => println!("refused {:?}", error.message()),
        }
    }
    Ok(())
}
