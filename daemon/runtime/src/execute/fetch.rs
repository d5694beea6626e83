//! Brings inputs whose values must be checked from a GPU to the host.

use pillion_protocol::Result;
use pillion_tensor::{Copier, Tensor};

use super::worker::Part;

/// For each part that needs them, its inputs as they will be once the copies are done.
pub struct Fetch(Vec<Option<Result<Vec<Tensor>>>>);

impl Fetch {
    /// False if all were checked as they came, or have been since.
    pub fn is_needed(parts: &[Part]) -> bool {
        parts.iter().any(is_unchecked)
    }

    pub fn start(parts: &[Part], copier: &mut Copier) -> Self {
        Self(
            parts
                .iter()
                .map(|part| is_unchecked(part).then(|| part.request.fetch(copier)))
                .collect(),
        )
    }

    /// Fails the requests whose values are wrong. `copies` is how the copies ended.
    pub fn check(self, parts: &[Part], copies: &Result<()>) {
        for (Part { request, .. }, inputs) in parts.iter().zip(self.0) {
            let checked = inputs
                .map(|inputs| copies.clone().and(inputs).and_then(|it| request.check_fetched(it)));
            if let Some(Err(error)) = checked {
                request.fail(error);
            }
        }
    }
}

fn is_unchecked(Part { request, .. }: &Part) -> bool {
    !request.is_checked() && !request.has_failed()
}
