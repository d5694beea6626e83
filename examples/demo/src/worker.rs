//! One application process: it tokenises, calls the daemon, and pools the answer.

use std::io::Read;

use anyhow::anyhow;
use pillion::{Client, Model};
use serde::{Deserialize, Serialize};
use tokenizers::Tokenizer;

#[derive(Serialize, Deserialize)]
pub struct Embedded {
    pub process: u32,
    pub sentence: String,
    /// Of length 1.
    pub vector: Vec<f32>,
    pub batch_size: u32,
    pub bytes_copied: u64,
}

pub fn run(tokenizer: &str, sentences: &[String]) -> anyhow::Result<()> {
    let mut tokenizer = Tokenizer::from_file(tokenizer).map_err(|cause| anyhow!(cause))?;
    tokenizer.with_padding(None);
    let client = Client::connect()?;
    let model = client.model("minilm")?;

    println!("ready");
    std::io::stdin().read_to_end(&mut Vec::new())?;
    for sentence in sentences {
        println!("{}", serde_json::to_string(&embed(&client, &model, &tokenizer, sentence)?)?);
    }
    Ok(())
}

fn embed(
    client: &Client,
    model: &Model,
    tokenizer: &Tokenizer,
    sentence: &str,
) -> anyhow::Result<Embedded> {
    let tokens = tokenizer.encode(sentence, true).map_err(|cause| anyhow!(cause))?;
    let shared = |values: &[u32]| -> pillion::Result<_> {
        let mut tensor = client.empty::<i64>(&[1, values.len()])?;
        tensor.iter_mut().zip(values).for_each(|(slot, &value)| *slot = value.into());
        Ok(tensor)
    };
    let response = model
        .request()
        .input("input_ids", shared(tokens.get_ids())?)
        .input("attention_mask", shared(tokens.get_attention_mask())?)
        .input("token_type_ids", shared(tokens.get_type_ids())?)
        .infer()?;

    let states = response.get::<f32>("last_hidden_state")?;
    let width = states.shape()[2];
    let mut vector: Vec<f32> =
        (0..width).map(|column| states.iter().skip(column).step_by(width).sum()).collect();
    let length = vector.iter().map(|value| value * value).sum::<f32>().sqrt();
    vector.iter_mut().for_each(|value| *value /= length);

    let stats = response.stats();
    Ok(Embedded {
        process: std::process::id(),
        sentence: sentence.to_owned(),
        vector,
        batch_size: stats.batch_size,
        bytes_copied: stats.bytes_copied,
    })
}
