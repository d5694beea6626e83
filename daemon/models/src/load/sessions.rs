//! What sets a session's load apart. A session names no model and chooses few settings, so it takes
//! what an operator has set up for its file, and a model that only sessions use goes after them.

use std::path::Path;
use std::time::{Duration, Instant};

use itertools::Itertools;
use pillion_config::Settings;
use pillion_protocol::{ModelInfo, STANDS_FOR, TensorSpec, printable};
use pillion_runtime::observe::client_label;

use super::job::in_background;
use super::loader::Loader;
use crate::files::Source;
use crate::load_request::LoadRequest;
use crate::registry::served::Served;
use crate::registry::table::{Entry, Table};
use crate::running::{Identity, Model};

/// The earlier models that one stands in for. The oldest is forgotten.
const MOST_PREDECESSORS: usize = 256;
const HOLDERS_SHOWN: usize = 8;
const NAME_CHARS: usize = 48;
/// How often a model that nobody holds is looked at again while it is busy.
const POLL: Duration = Duration::from_secs(1);

/// An operator's model that answers for the session's own.
pub fn find_configured(
    table: &Table,
    request: &LoadRequest,
    wanted: &Identity,
) -> Option<ModelInfo> {
    let asked =
        Settings::parse(&request.origin.settings).ok().filter(|_| request.origin.is_session)?;
    let usable = table.by_name.values().filter(|entry| entry.lost().is_none());
    let models = usable.filter_map(Entry::engine).filter(|model| {
        let is_operators = model.origin.loader.is_none() || model.identity.settings.sessions_follow;
        is_operators && request.rights().is_none_or(|rights| rights.may_use(&model.info.name))
    });
    let fingerprint = wanted.fingerprint();
    let is_tuned = |Model { identity: own, info, .. }: &Model| {
        (info.fingerprint, &own.listing) == (fingerprint, &None)
            && asked.is_served_by(&own.settings)
            // A cache would repeat its draws.
            && (own.settings.cache.is_none() || info.properties.iter().all(|it| it.0 != "draws"))
    };
    let model = models
        .filter(|model| model.origin.stands_for.contains(&fingerprint) || is_tuned(model))
        .min_by_key(|model| !model.identity.settings.sessions_follow)?;
    let mut info = model.info.clone();
    info.properties.push((STANDS_FOR.into(), fingerprint.to_string()));
    Some(info)
}

/// Most published files are called `model.onnx`, so their folders have to tell them apart.
pub fn name_for(path: &Path) -> String {
    let stem = Source::default_name(path);
    let folders = path.ancestors().skip(1).filter_map(|folder| folder.file_name()?.to_str());
    let mut inner: Vec<_> = folders.take_while(|it| !it.starts_with("models--")).collect();
    let outer = path.ancestors().nth(inner.len() + 1).and_then(|it| it.file_name()?.to_str());
    // Hugging Face's cache has `models--OWNER--NAME/snapshots/REVISION/`.
    let repository = outer.and_then(|it| it.strip_prefix("models--")).filter(|_| inner.len() >= 2);
    inner.truncate(if repository.is_some() { inner.len() - 2 } else { inner.len() });
    inner.retain(|it| *it != "onnx" && !it.bytes().all(|byte| byte.is_ascii_digit()));
    let is_generic = stem == "model" && !path.starts_with("/dev/null");
    let words = match repository {
        Some(name) => {
            let own = Some(&*stem).filter(|_| !is_generic);
            [name].into_iter().chain(inner.into_iter().rev()).chain(own).collect_vec()
        }
        None if is_generic && !inner.is_empty() => inner.into_iter().take(2).rev().collect(),
        None => return stem,
    };
    let short = |word: &&str| printable(word).chars().take(NAME_CHARS).collect::<String>();
    words.iter().take(3).map(short).join("-")
}

impl Loader {
    /// For a model that is about to take its name. Gives what its loader should know of the swap.
    pub fn succeed(&self, new: &mut Model) -> Vec<String> {
        let (table, name) = (self.models.table.read(), new.info.name.clone());
        let old = table.by_name.get(&name).and_then(Entry::engine);
        let Some(old) = old.filter(|_| new.origin.is_swap) else { return Vec::new() };
        let keys = |model: &Model| Settings::keys_of(&model.origin.settings);
        let (kept, mut notes) = (keys(new), Vec::new());
        let dropped = keys(old).into_iter().filter(|key| !kept.contains(key)).join(", ");
        if !dropped.is_empty() && old.info.fingerprint != new.info.fingerprint {
            notes.push(format!("these settings went with the model that it replaces: {dropped}"));
        }
        let follows = new.identity.settings.sessions_follow;
        let fits = have_the_same_ports(&old.info, &new.info);
        if follows && fits {
            let earlier = old.origin.stands_for.iter().copied();
            let all = std::iter::once(old.info.fingerprint).chain(earlier).unique();
            new.origin.stands_for = all.take(MOST_PREDECESSORS).collect();
        }
        if old.info.fingerprint == new.info.fingerprint {
            return notes;
        }
        let left = self.models.holders.take(&name, |it| it.is_session || old.origin.is_unnamed);
        let shown = left.iter().take(HOLDERS_SHOWN).map(|it| client_label(&it.name, it.pid));
        let more = if left.len() > HOLDERS_SHOWN { " and more" } else { "" };
        let outcome = match (follows, fits) {
            (true, true) => "follow it from their next run, if they are sessions",
            (true, false) => "go on with the old model, as its inputs or outputs differ",
            (false, _) => "go on with the old model; sessions follow with `sessions_follow = true`",
        };
        if !left.is_empty() {
            notes.push(format!("{}{more} {outcome}", shown.collect_vec().join(", ")));
        }
        notes
    }

    /// Unloads the models of sessions that have all gone. Gives when to look again.
    pub fn unload_unheld(&mut self) -> Duration {
        let (table, now) = (self.models.table.read(), Instant::now());
        let is_step = |name: &str| table.served().flat_map(Served::steps).any(|step| step == name);
        let unheld: Vec<_> = (table.models())
            .filter(|model| {
                model.origin.is_session && self.models.holders.of(&model.info.name).is_empty()
            })
            .filter(|model| !is_step(&model.info.name))
            .collect();
        self.unheld.retain(|name, _| unheld.iter().any(|model| model.info.name == *name));
        let (mut due, mut patience) = (Vec::new(), Duration::MAX);
        for model in unheld {
            let name = &model.info.name;
            let since = *self.unheld.entry(name.clone()).or_insert(now);
            // A program that runs briefly would otherwise never get its compile or its check.
            let is_working = model.check.is_some()
                || model.programs().is_some_and(|it| it.progress().is_some())
                || table.by_name[name].loads > 0;
            let idle = model.runner.idle_since().filter(|_| !is_working);
            match idle.map(|idle| (idle.max(since) + table.session_linger).duration_since(now)) {
                Some(Duration::ZERO) => due.push(name.clone()),
                left => patience = patience.min(left.unwrap_or(POLL)),
            }
        }
        drop(table);
        for name in due {
            tracing::info!(model = name, "its last session has gone");
            let counted = self.models.table.write().add_task(false);
            counted.and_then(|()| self.unload(&name, None)).into_iter().for_each(in_background);
        }
        patience
    }
}

/// By name and type, in their order.
fn have_the_same_ports(old: &ModelInfo, new: &ModelInfo) -> bool {
    let ports = |all: &[TensorSpec]| all.iter().map(|it| (it.name.clone(), it.dtype)).collect_vec();
    ports(&old.inputs) == ports(&new.inputs) && ports(&old.outputs) == ports(&new.outputs)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_tells_published_files_apart_whatever_their_revision_or_cache() {
        for (path, name) in [
            ("/a/hub/models--Xenova--MiniLM/snapshots/7f3/onnx/model.onnx", "Xenova--MiniLM"),
            (
                "/b/models--Xenova--MiniLM/snapshots/a1/onnx/model_q4.onnx",
                "Xenova--MiniLM-model_q4",
            ),
            ("/b/models--o--sd/snapshots/a1/unet/model.onnx", "o--sd-unet"),
            ("/cache/clip/ViT-B-32/textual/model.onnx", "ViT-B-32-textual"),
            ("/models/resnet/3/model.onnx", "models-resnet"),
            ("/srv/silero_vad.onnx", "silero_vad"),
            ("/dev/null/model.onnx", "model"),
            ("/model.onnx", "model"),
        ] {
            assert_eq!(name_for(path.as_ref()), name);
        }
    }
}
