//! Puts idle models to sleep, least recently used first, while all take more than `model_memory`.

use pillion_runtime::execute::Devices;

use super::Model;
use super::served::Body;
use super::table::Entries;

/// Makes room for `coming` bytes. Gives whether the models now fit, or as well as they ever could.
pub(super) fn make_room(entries: &Entries, coming: usize, devices: &Devices) -> bool {
    loop {
        // No request can come between finding a model idle and taking its engines away.
        let mut table = entries.0.write();
        let awake = || table.models().filter(|model| model.memory_bytes() > 0);
        let used = awake().map(Model::memory_bytes).sum::<usize>() + coming;
        // A model that is too large by itself would only be loaded again for each request.
        if table.budget.is_none_or(|budget| used <= budget)
            || awake().count() + usize::from(coming > 0) <= 1
        {
            return true;
        }
        let idle = awake().filter_map(|model| Some((model.runner.idle_since()?, model)));
        let Some(Ok(sleeper)) =
            idle.min_by_key(|&(since, _)| since).map(|(_, model)| model.asleep(devices))
        else {
            return false;
        };
        let name = sleeper.info().name.clone();
        let served = table.served_mut(&name);
        let old = served.map(|it| std::mem::replace(&mut it.body, Body::Engine(Box::new(sleeper))));
        drop(table);
        drop(old);
        tracing::info!(
            model = name,
            "asleep until its next request, to stay within `model_memory`"
        );
    }
}
