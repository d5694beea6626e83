//! How much of a compiled model's work the CPU does, and whether that will last.

use super::ModelStatus;

/// With fewer shapes that lack a program, they may yet get one each.
const MANY_SHAPES: usize = 8;
/// Below this share, the odd request on the CPU is not worth a line.
const NOTABLE: f64 = 0.1;

impl ModelStatus {
    /// Fills `cpu_share` and `rare_shapes`. `advice` says why padding does not help, and what would.
    pub fn with_cpu_share(self, advice: &str) -> Self {
        let Some(programs) = &self.programs else { return self };
        let tally = self.tally();
        let on_cpu: u64 = self.queues.iter().map(|counts| counts.answered_by_cpu).sum();
        let (answered, shapes) = (tally.answered - tally.failed, programs.shapes_without_program);
        let share = on_cpu as f64 / answered.max(1) as f64;
        let rare_shapes = (shapes >= MANY_SHAPES && share >= NOTABLE).then(|| {
            format!(
                "the CPU has served {:.0}% of its {answered} requests, as their shapes rarely \
                 recur ({shapes} have no program); {advice}",
                100.0 * share
            )
        });
        Self { cpu_share: Some(share), rare_shapes, ..self }
    }
}
