//! One application process: it tokenises, calls the daemon, and pools the answer.

use std::io::Read;
use std::time::{Duration, Instant};

use anyhow::anyhow;
use pillion::{Client, Model, Replay};
use serde::{Deserialize, Serialize};
use tokenizers::Tokenizer;

const LONGEST_WAIT_FOR_GRAPHS: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
pub struct Embedded {
    pub process: u32,
    pub sentence: String,
    /// Of length 1.
    pub vector: Vec<f32>,
    pub calls: Vec<Call>,
}

/// From an answer's stats.
#[derive(Serialize, Deserialize)]
pub struct Call {
    pub batch_size: u32,
    pub bytes_copied: u64,
    pub device: Option<u32>,
    pub replay: Option<String>,
}

pub fn run(tokenizer: &str, sentences: &[String]) -> anyhow::Result<()> {
    let mut tokenizer = Tokenizer::from_file(tokenizer).map_err(|cause| anyhow!(cause))?;
    tokenizer.with_padding(None);
    let client = Client::connect()?;
    let model = client.model("minilm")?;

    println!("ready");
    std::io::stdin().read_to_end(&mut Vec::new())?;
    let empty = |sentence: &String| Embedded {
        process: std::process::id(),
        sentence: sentence.clone(),
        vector: Vec::new(),
        calls: Vec::new(),
    };
    let (mut embedded, started) = (Vec::from_iter(sentences.iter().map(empty)), Instant::now());
    // On a GPU a shape gets its graph after a few plain runs, so the sentences repeat until then.
    loop {
        let mut awaits_graph = false;
        for one in &mut embedded {
            let (vector, call) = embed(&client, &model, &tokenizer, &one.sentence)?;
            awaits_graph |= call.replay.as_deref() == Some(Replay::Pending.name());
            one.vector = vector;
            one.calls.push(call);
        }
        if !awaits_graph || started.elapsed() > LONGEST_WAIT_FOR_GRAPHS {
            break;
        }
    }
    for one in &embedded {
        println!("{}", serde_json::to_string(one)?);
    }
    Ok(())
}

fn embed(
    client: &Client,
    model: &Model,
    tokenizer: &Tokenizer,
    sentence: &str,
) -> anyhow::Result<(Vec<f32>, Call)> {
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
    let call = Call {
        batch_size: stats.batch_size,
        bytes_copied: stats.bytes_copied,
        device: stats.device,
        replay: stats.replay.map(|replay| replay.name().into()),
    };
    Ok((vector, call))
}
