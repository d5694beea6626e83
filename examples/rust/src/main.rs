//! Keeps 64 requests in flight on one thread, so that the daemon can batch them.
//!
//! Usage: in-flight MODEL.onnx SHAPE, such as `in-flight resnet18.onnx 1,3,224,224`. The model
//! takes one float32 input.

use std::error::Error;

use futures_util::{StreamExt, TryStreamExt, stream};
use pillion::{Client, LoadOptions, Model};

const REQUESTS: usize = 256;
const IN_FLIGHT: usize = 64;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [path, shape] = &arguments[..] else {
        return Err("usage: in-flight MODEL.onnx SHAPE".into());
    };
    let shape: Vec<usize> = shape.split(',').map(str::parse).collect::<Result<_, _>>()?;

    let client = Client::connect()?;
    let model = client.load_async(path, &LoadOptions::new()).await?;
    let calls = stream::iter(0..REQUESTS).map(|number| call(&client, &model, &shape, number));
    let mut answers = calls.buffered(IN_FLIGHT);
    while let Some(line) = answers.try_next().await? {
        println!("{line}");
    }
    Ok(())
}

async fn call(
    client: &Client,
    model: &Model,
    shape: &[usize],
    number: usize,
) -> pillion::Result<String> {
    // In shared memory, where the daemon reads it.
    let mut input = client.empty::<f32>(shape)?;
    input.fill(number as f32);
    let response = model.request().input(&model.info().inputs[0].name, input).infer_async().await?;
    let output = response.get::<f32>(&model.info().outputs[0].name)?;
    Ok(format!("{number}: {} in a batch of {}", output[0], response.stats().batch_size))
}
