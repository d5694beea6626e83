//! The models that detectors have uploaded: one for each content, for as long as one has use for it.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pillion_models::{Cause, Event, LoadRequest, Models, Origin};
use pillion_protocol::{Result, error};
use pillion_runtime::quota::Resource;
use rustix::fs::{MemfdFlags, memfd_create};
use tokio::sync::watch;

use crate::client::Client;

const PREFIX: &str = "frigate-";
const STEM_LETTERS: usize = 64;
const HASH_DIGITS: usize = 8;

/// An upload in a file of its own, which the supervisor keeps for a restart.
pub struct ModelFile {
    name: String,
    digest: blake3::Hash,
    origin: Origin,
}

pub struct Upload {
    pub name: String,
    digest: blake3::Hash,
    /// Its fingerprint, or why it has none.
    outcome: watch::Receiver<Option<Result<u64>>>,
}

#[derive(Default)]
pub struct Uploads {
    by_name: Mutex<HashMap<String, Entry>>,
    claim_on_all: Arc<()>,
}

struct Entry {
    /// `None` for a model that the supervisor has brought back, until it is uploaded again.
    upload: Option<Arc<Upload>>,
    last_held: Instant,
}

impl ModelFile {
    pub fn new(file_name: &str, content: &[u8], settings: String) -> Result<Self> {
        let mut hasher = blake3::Hasher::new();
        let digest = hasher.update(settings.as_bytes()).update(b"\0").update(content).finalize();
        let stem = stem(file_name);
        let name = format!("{PREFIX}{stem}-{}", &digest.to_hex()[..HASH_DIGITS]);
        let write = || -> io::Result<_> {
            let mut file = File::from(memfd_create("pillion-upload", MemfdFlags::CLOEXEC)?);
            file.write_all(content).map(|()| Arc::new(file))
        };
        let file = write().map_err(|cause| error!(Overloaded, "cannot keep an upload: {cause}"))?;
        // Whatever it is called, it is read as ONNX: a .mxr file would hold code for the GPU.
        let origin = Origin::new(Path::new(&format!("/upload/{stem}.onnx")), &settings);
        Ok(Self { name, digest, origin: Origin { file: Some(file), is_swap: false, ..origin } })
    }
}

impl Upload {
    /// `None` while it loads.
    pub fn outcome(&self) -> Option<Result<u64>> {
        self.outcome.borrow().clone()
    }

    pub async fn until_loaded(&self) -> Result<()> {
        let _ = self.outcome.clone().wait_for(Option::is_some).await;
        self.outcome().unwrap_or(Err(error!(Unavailable, "the daemon is stopping"))).map(drop)
    }
}

impl Uploads {
    /// No model is unloaded while this lives. After a restart, a detector says which one is its own
    /// only when something moves, and must not have to wait for a load then.
    pub fn claim_all(&self) -> Arc<()> {
        self.claim_on_all.clone()
    }

    /// Starts its load, unless that has been done. It stays loaded while the result is held.
    pub fn load(&self, models: &Models, client: &Client, file: ModelFile) -> Result<Arc<Upload>> {
        let (ModelFile { name, digest, origin }, rights) = (file, Arc::new(client.rights()));
        rights.check_use(&name)?;
        let is_good = |known: &Arc<Upload>| {
            let is_served = |fingerprint| models.with(&name, fingerprint, &rights, |_| Ok(()));
            known.digest == digest
                && known.outcome().is_none_or(|it| it.and_then(is_served).is_ok())
        };
        let mut by_name = self.by_name.lock();
        if let Some(known) = by_name.get(&name).and_then(|it| it.upload.clone()).filter(is_good) {
            return Ok(known);
        }
        let (sender, outcome) = watch::channel(None);
        let listener = Box::new(move |event: Event<'_>| {
            if let Event::Done(info) = event {
                sender.send_replace(Some(info.map(|info| info.fingerprint)));
            }
        });
        let cause = Cause::Client(rights, client.account.claim(Resource::Loads, 1)?);
        let origin = Origin { loader: Some(client.credentials.clone()), ..origin };
        models
            .load(LoadRequest { listener, ..LoadRequest::unasked(name.clone(), origin, cause) })?;
        let upload = Arc::new(Upload { name: name.clone(), digest, outcome });
        by_name.insert(name, Entry { upload: Some(upload.clone()), last_held: Instant::now() });
        Ok(upload)
    }

    /// Unloads those that no detector has held for `time`.
    pub fn unload_unused(&self, models: &Models, time: Duration) {
        let (mut by_name, now) = (self.by_name.lock(), Instant::now());
        for (name, _) in models.states().into_iter().filter(|(name, _)| is_an_uploads(name)) {
            by_name.entry(name).or_insert(Entry { upload: None, last_held: now });
        }
        by_name.retain(|name, Entry { upload, last_held }| {
            let is_held = upload.as_ref().is_some_and(|it| Arc::strong_count(it) > 1);
            if is_held || Arc::strong_count(&self.claim_on_all) > 1 {
                *last_held = now;
            }
            now - *last_held < time || models.unload(name, None, drop).is_err()
        });
    }
}

/// What is safe of it in a name and in a path.
fn stem(file_name: &str) -> String {
    let letters = file_name.strip_suffix(".onnx").unwrap_or(file_name).chars().take(STEM_LETTERS);
    let is_safe = |letter: char| letter.is_ascii_alphanumeric() || letter == '-';
    let stem: String = letters.map(|letter| if is_safe(letter) { letter } else { '_' }).collect();
    if stem.is_empty() { "model".into() } else { stem }
}

fn is_an_uploads(name: &str) -> bool {
    let hash = name.strip_prefix(PREFIX).and_then(|rest| Some(rest.rsplit_once('-')?.1));
    hash.is_some_and(|it| it.len() == HASH_DIGITS && it.bytes().all(|it| it.is_ascii_hexdigit()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_file_name_gives_a_plain_name_and_an_onnx_path() {
        let long = "é".repeat(4000);
        for file_name in ["", "../../etc/x", "a\nb.mxr", "yolo:2", &long] {
            let ModelFile { name, origin, .. } =
                ModelFile::new(file_name, b"x", "".into()).unwrap();
            assert!(is_an_uploads(&name) && name.len() < 100, "{name}");
            assert!(name.chars().all(|it| it.is_ascii_alphanumeric() || "-_".contains(it)));
            assert_eq!(origin.path().parent(), Some(Path::new("/upload")));
            assert_eq!(origin.path().extension(), Some("onnx".as_ref()));
        }
        assert!(!is_an_uploads("frigate-yolo") && !is_an_uploads("frigate-yolo-detector"));
    }
}
