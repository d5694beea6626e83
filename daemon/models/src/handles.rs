//! Whether a name still means what a client's handle has last seen behind it. Only a swap that
//! someone asked for may change that: a crash, a restart or a wake may not.

use std::collections::BTreeMap;

use pillion_protocol::{ModelInfo, Result, error};
use pillion_tensor::signature::fingerprint;

use super::served::{Body, Found, Served};
use super::table::Table;

impl Found<'_> {
    /// Describes the model if it was swapped in since `last_seen`, and fails if it differs for any
    /// other reason. A client that has seen nothing takes any model.
    pub fn successor_of(
        &self,
        last_seen: impl ExactSizeIterator<Item = u64> + Clone,
    ) -> Result<Option<&ModelInfo>> {
        let info = self.served.info();
        if last_seen.len() == 0 || info.seen().eq(last_seen.clone()) {
            return Ok(None);
        }
        self.check_swap(last_seen.collect()).map(|()| Some(info))
    }

    #[cold]
    fn check_swap(&self, mut last_seen: Vec<u64>) -> Result<()> {
        let (served, info) = (self.served, self.served.info());
        let other_content = |model: &str| {
            error!(
                NotFound,
                "model {model:?} has other content than this handle was for, as after a restart of \
                 the daemon with other files; to use it, load or look up {:?} again",
                info.name
            )
        };
        if last_seen.swap_remove(0) != info.fingerprint {
            return if served.is_swap { Ok(()) } else { Err(other_content(&info.name)) };
        }
        last_seen.sort_unstable();
        let is_seen =
            |name: &str, step: &Served| last_seen.binary_search(&step_hash(name, step)).is_ok();
        let unswapped =
            self.table.reached_from(served, |name, step| !step.is_swap || is_seen(name, step));
        let changed = unswapped.into_iter().find(|(name, step)| !is_seen(name, step));
        changed.map_or(Ok(()), |(name, _)| Err(other_content(name)))
    }
}

impl Table {
    /// For [`ModelInfo::steps`].
    pub fn step_hashes(&self, pipeline: &Served) -> Vec<u64> {
        let steps = self.reached_from(pipeline, |_, _| true);
        steps.into_iter().map(|(name, step)| step_hash(name, step)).collect()
    }

    /// Brings each pipeline's [`ModelInfo::steps`] up to date.
    pub fn renew_step_hashes(&mut self) {
        let pipelines = self.served().filter(|served| served.pipeline().is_some());
        let all: Vec<_> =
            pipelines.map(|it| (it.info().name.clone(), self.step_hashes(it))).collect();
        for (name, steps) in all {
            if let Some(Served { body: Body::Pipeline(pipeline, _), .. }) = self.served_mut(&name) {
                pipeline.info.steps = steps;
            }
        }
    }

    /// The models of a pipeline's steps at any depth, but none that fails `counts` or lies behind one.
    fn reached_from<'a>(
        &'a self,
        pipeline: &'a Served,
        counts: impl Fn(&str, &Served) -> bool,
    ) -> BTreeMap<&'a str, &'a Served> {
        let (mut reached, mut next) = (BTreeMap::new(), Vec::from_iter(pipeline.steps()));
        while let Some(name) = next.pop() {
            if let Some(step) = self.entry(name).and_then(|entry| entry.model.as_ref())
                && counts(name, step)
                && reached.insert(name, step).is_none()
            {
                next.extend(step.steps());
            }
        }
        reached
    }
}

fn step_hash(name: &str, step: &Served) -> u64 {
    let mut hasher = blake3::Hasher::new();
    hasher.update(&step.info().fingerprint.to_le_bytes()).update(name.as_bytes());
    fingerprint(hasher.finalize().as_bytes())
}
