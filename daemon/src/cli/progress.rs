//! Goes through models one at a time, and prints what became of each.

use std::time::Duration;

use anyhow::{Context, bail};
use indicatif::{ProgressBar, ProgressStyle};
use pillion::ModelInfo;
use pillion_models::Engine;
use pillion_protocol::printable;

use super::output::{print, say};

/// Shows progress and prints each result. One model's failure does not stop the others.
pub fn for_each_model<T>(
    models: impl ExactSizeIterator<Item = (String, T)>,
    mut action: impl FnMut(&str, T, &mut dyn FnMut(&str)) -> pillion::Result<ModelInfo>,
) -> anyhow::Result<()> {
    let (count, mut failed) = (models.len(), 0);
    for (name, model) in models {
        let shown = printable(&name);
        let spinner = ProgressBar::new_spinner()
            .with_style(ProgressStyle::with_template("{spinner} {msg} ({elapsed})")?);
        spinner.enable_steady_tick(Duration::from_millis(100));
        let outcome = action(&name, model, &mut |stage| {
            if spinner.is_hidden() {
                eprintln!("{shown}: {stage}");
            }
            spinner.set_message(format!("{shown}: {stage}"));
        });
        spinner.finish_and_clear();
        match outcome {
            Ok(info) => describe(&info)?,
            Err(error) if count == 1 => return Err(error).context(shown),
            Err(error) => {
                eprintln!("error: {shown}: {error}");
                failed += 1;
            }
        }
    }
    if failed > 0 {
        bail!("{failed} of {count} models failed");
    }
    Ok(())
}

pub fn describe(info: &ModelInfo) -> anyhow::Result<()> {
    let batches = info.max_batch.map(|rows| format!(", in batches of up to {rows} rows"));
    let device = Engine::named(&info.engine)
        .map_or("", |engine| if engine.api.is_some() { " (GPU)" } else { " (CPU)" });
    say!("{} runs on {}{device}{}", info.name, info.engine, batches.unwrap_or_default())?;
    print(info.inputs.iter().map(|spec| format!("  input  {spec}")))?;
    print(info.outputs.iter().map(|spec| format!("  output {spec}")))?;
    print(info.notes.iter().map(|note| format!("  {note}")))
}
