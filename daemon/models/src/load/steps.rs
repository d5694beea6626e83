//! The slow steps of a load on an engine. They touch no name, and any thread can take them.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::RwLock;
use pillion_config::{Choice, Count, Settings};
use pillion_protocol::{Result, fail};
use pillion_runtime::crash_record::Recorder;
use pillion_tensor::about;

use crate::files::{Contents, PrivateFolder, Source, Stamps};
use crate::inspect::background::{BackgroundCheck, Setup};
use crate::inspect::{CacheEntry, Check, CheckResults, Decision, Inspected, Observer, decide};
use crate::options;
use crate::origin::Origin;
use crate::registry::{Models, budget};
use crate::running::{Candidate, Identity, Model, Start, open_instances};

/// The CPU time of its probe that a load waits for. An unoptimised build takes longer for the same.
const HASTE: Duration = Duration::from_secs(if cfg!(debug_assertions) { 4 } else { 1 });
/// And so many times that, where its settings ask for batches or another model serves meanwhile.
const WITHOUT_HURRY: u32 = 10;
/// A model with more weights is opened while its probe runs, at the risk of having to open its variant too.
const LARGE_BYTES: usize = 32 << 20;
/// Under `model_memory`, a model with more weights is not opened twice.
const SMALL_BYTES: usize = 16 << 20;

/// A model that was loading at crash after crash starts alone, so that the next one clears the others.
static STARTING: RwLock<()> = RwLock::new(());

/// A model in private memory, with its engine.
pub struct Read {
    pub candidate: Candidate,
    pub decision: Decision,
    pub stamps: Option<(Stamps, Choice)>,
    contents: Contents,
}

/// What the loader knows of a load's surroundings.
pub struct Circumstances {
    pub name: String,
    pub start: Start,
    pub replaces: bool,
    /// Those of the loads beside it.
    pub other_bytes: usize,
}

/// Its settings as they tell models apart, and the engine that they choose.
pub fn settings(models: &Models, origin: &Origin) -> Result<(Settings, Choice)> {
    let settings = Settings::parse(&origin.settings)?;
    let choice = settings.engine.unwrap_or_else(|| models.table.read().engine);
    let threads =
        Some(Count(options::threads(&settings))).filter(|it| it.0 < pillion_engine_ort::threads());
    Ok((Settings { engine: None, text: String::new(), threads, ..settings }, choice))
}

/// Fails if this content is not what it was, or may not be loaded.
pub fn check_identity(models: &Models, origin: &Origin, identity: &Identity) -> Result<()> {
    origin.check_content(identity.fingerprint())?;
    if let Some(reason) = models.services.access.quarantine().on_model(identity.fingerprint()) {
        fail!(ModelError, "{reason}");
    }
    Ok(())
}

/// Reads it into private memory, picks its engine and hashes its content.
pub fn read(models: &Models, origin: &Origin) -> Result<Read> {
    let ((settings, choice), read_at) = (settings(models, origin)?, SystemTime::now());
    let explain = |error| match origin.fingerprint {
        Some(_) => about("its files are no longer as they were loaded", error),
        None => error,
    };
    let (source, folder) = origin.read(&models.services.scratch).map_err(explain)?;
    let (contents, decision) =
        (Contents::new(&source, read_at)?, decide(choice, source.clone(), &settings)?);
    let (digest, listing) = (decision.whole().digest()?, origin.listing.clone());
    let identity = Identity { digest, engine: decision.engine.name, settings, listing };
    check_identity(models, origin, &identity)?;
    let candidate = Candidate { origin: origin.holding(&decision.whole()), identity, folder };
    let stamps = Stamps::new(&source, read_at).map(|stamps| (stamps, choice));
    Ok(Read { candidate, decision, stamps, contents })
}

/// Has a child process open and check it, unless that was done before, and then starts it.
pub fn start(
    models: &Models,
    Read { mut candidate, mut decision, stamps, contents }: Read,
    Circumstances { name, mut start, replaces, other_bytes }: Circumstances,
    observer: &mut dyn Observer,
) -> Result<Model> {
    copy_weights(models, &mut decision, &mut candidate.folder)?;
    let (Identity { settings, listing, .. }, contents) =
        (candidate.identity.clone(), Arc::new(contents));
    let (fingerprint, bytes) = (candidate.identity.fingerprint(), decision.source.weight_bytes());
    let (check, known) = begin_check(models, &mut candidate, &decision, &contents, replaces)?;
    let awaited = check.as_ref().filter(|_| known.is_none());
    let mut results = match (known, awaited) {
        (Some(known), _) => known,
        (None, check) => {
            check.expect("a model with no results has a check").wait(None, observer)?
        }
    };

    let inspect = |results: &CheckResults| {
        Inspected::new(decision.clone(), settings.clone(), listing.clone(), results.clone())
    };
    let coming = if start.instances.is_empty() { bytes + other_bytes } else { 0 };
    if let Some(check) = awaited.filter(|_| !results.is_complete) {
        if bytes > LARGE_BYTES {
            budget::make_room(models, coming);
            let _starting = starting(models, &name, fingerprint);
            (start.instances, start.reservations) = open_instances(&inspect(&results)?)?;
        }
        results = check.wait(Some(results), observer)?;
        if results.frees_first_axis {
            (start.instances, start.reservations) = Default::default();
        }
    }
    budget::make_room(models, coming);
    observer.progress("starting the engine");
    let key = (candidate.identity.digest.into(), candidate.identity.engine.to_owned());
    (candidate.origin.checked, candidate.origin.fingerprint) =
        (Some((key, results.clone())), Some(fingerprint));
    start.may_copy_weights = bytes <= SMALL_BYTES || models.table.read().budget.is_none();
    let (_starting, on_change) =
        (starting(models, &name, fingerprint), Box::new(models.reviewer()));
    let mut model =
        Model::start(name, candidate, &inspect(&results)?, start, &models.services, on_change)?;
    contents.confirm()?;
    model.check = check.filter(|_| !results.is_complete);
    model.note_file(stamps);
    Ok(model)
}

/// MIGraphX goes back to external weights for each compile, and ONNX Runtime maps those of nodes
/// and subgraphs.
fn copy_weights(
    models: &Models,
    decision: &mut Decision,
    folder: &mut Option<PrivateFolder>,
) -> Result<()> {
    if let (whole @ Source::Onnx(model), None) = (&decision.whole(), &folder)
        && whole.has_external_weights()
        && (model.facts.external.has_nested_tensors || decision.is_to_compile())
    {
        let folder = folder.insert(PrivateFolder::new(&models.services.scratch)?);
        decision.move_to(folder.copy(model)?)?;
    }
    Ok(())
}

/// Gives what is known from before a crash or a sleep, or from the cache, and a check for the rest.
fn begin_check(
    models: &Models,
    Candidate { origin, identity, .. }: &mut Candidate,
    decision: &Decision,
    contents: &Arc<Contents>,
    replaces: bool,
) -> Result<(Option<BackgroundCheck>, Option<CheckResults>)> {
    let Identity { digest, engine, settings, listing } = &*identity;
    let is_own = |((known, on), _): &(([u8; 32], String), _)| digest == known && on == engine;
    let earlier = origin.checked.take().filter(is_own).map(|(_, results)| results);
    if earlier.as_ref().is_some_and(|it| it.is_complete) {
        return Ok((None, earlier));
    }
    let check = Check::new(decision, settings, listing.as_deref())?;
    let folder = models.services.cache.folder().filter(|_| decision.source.file().is_some());
    let cache = folder.map(|folder| CacheEntry::new(folder, *digest, decision, &check));
    let known = cache.as_ref().and_then(CacheEntry::read).or(earlier);
    let Settings { batch, max_batch, max_wait, pad, .. } = settings;
    let asks_for_batches =
        *batch == Some(true) || max_batch.is_some() || max_wait.is_some() || pad.is_some();
    let haste = match &known {
        Some(known) if known.is_complete => return Ok((None, Some(known.clone()))),
        Some(_) => Duration::ZERO,
        None if asks_for_batches || replaces || decision.is_to_compile() => WITHOUT_HURRY * HASTE,
        None => HASTE,
    };
    let (contents, on_end) = (contents.clone(), Box::new(models.reviewer()));
    Ok((Some(BackgroundCheck::start(Setup { check, haste, contents, cache, on_end })?), known))
}

/// While this lives, a crash is put down to the model.
fn starting(models: &Models, name: &str, fingerprint: u64) -> impl Sized + use<> {
    let is_suspect = models.services.access.quarantine().suspects.contains(&fingerprint);
    let turn = (is_suspect.then(|| STARTING.write()), (!is_suspect).then(|| STARTING.read()));
    let recorder = Recorder::new(name, fingerprint);
    recorder.begin(std::iter::empty());
    (recorder, turn)
}
