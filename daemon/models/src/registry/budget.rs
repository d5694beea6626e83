//! Puts idle models to sleep, least recently used first, while all take more than `model_memory`.

use super::models::Models;
use crate::running::Model;

/// Makes room for `coming` bytes. Gives whether the models now fit, or as well as they ever could.
pub fn make_room(models: &Models, coming: usize) -> bool {
    loop {
        // No request can come between finding a model idle and taking its engines away.
        let mut table = models.table.write();
        let awake = || table.models().filter(|model| model.memory_bytes() > 0);
        let used = awake().map(Model::memory_bytes).sum::<usize>() + coming;
        // A model that is too large by itself would only be loaded again for each request.
        let is_alone = awake().count() + usize::from(coming > 0) <= 1;
        if is_alone || table.budget.is_none_or(|budget| used <= budget) {
            return true;
        }
        let idle = awake().filter_map(|it| Some((it.runner.idle_since()?, it.info.name.clone())));
        let Some((_, name)) = idle.min() else { return false };
        let Some(model) = table.engine_mut(&name) else {
            return false;
        };
        let Ok(engines) = model.fall_asleep(&models.services.devices) else { return false };
        drop((table, engines));
        tracing::info!(
            model = name,
            "asleep until its next request, to stay within `model_memory`"
        );
    }
}
