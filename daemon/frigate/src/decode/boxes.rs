//! Boxes, and the choice among those that overlap.

use super::Size;

pub const MOST_DETECTIONS: usize = 20;
/// A score must pass it, as in Frigate's own detectors.
pub const THRESHOLD: f32 = 0.4;
/// Of intersection over union.
const MOST_OVERLAP: f32 = 0.4;

#[derive(Clone, Copy, Debug)]
pub struct Detection {
    pub class: f32,
    pub score: f32,
    /// In fractions of the picture.
    pub area: Rectangle,
}

#[derive(Clone, Copy, Debug)]
pub struct Rectangle {
    pub left: f32,
    pub top: f32,
    pub right: f32,
    pub bottom: f32,
}

impl Rectangle {
    pub fn of_corners([left, top, right, bottom]: [f32; 4]) -> Self {
        Self { left, top, right, bottom }
    }

    pub fn around([x, y, width, height]: [f32; 4]) -> Self {
        Self::of_corners([x - width / 2.0, y - height / 2.0, x + width / 2.0, y + height / 2.0])
    }

    /// From pixels to fractions.
    pub fn within(self, size: Size) -> Self {
        let (Self { left, top, right, bottom }, width, height) =
            (self, size.width as f32, size.height as f32);
        Self::of_corners([left / width, top / height, right / width, bottom / height])
    }

    pub fn clipped(self) -> Self {
        Self::of_corners(self.corners().map(|fraction| fraction.clamp(0.0, 1.0)))
    }

    pub fn corners(self) -> [f32; 4] {
        [self.left, self.top, self.right, self.bottom]
    }

    fn overlaps(self, other: Self) -> bool {
        let size = |it: Self| (it.right - it.left).max(0.0) * (it.bottom - it.top).max(0.0);
        let shared = size(Self {
            left: self.left.max(other.left),
            top: self.top.max(other.top),
            right: self.right.min(other.right),
            bottom: self.bottom.min(other.bottom),
        });
        shared > MOST_OVERLAP * (size(self) + size(other) - shared)
    }
}

/// The first of the highest scores, with its place. A NaN never wins.
pub fn best_class(scores: impl Iterator<Item = f32>) -> (f32, f32) {
    let better = |best: (usize, f32), next: (usize, f32)| if next.1 > best.1 { next } else { best };
    let (class, score) = scores.enumerate().fold((0, f32::NEG_INFINITY), better);
    (class as f32, score)
}

pub fn best(candidates: Vec<Detection>) -> Vec<Detection> {
    by_falling_score(candidates).take(MOST_DETECTIONS).collect()
}

/// Non-maximum suppression. As in Frigate, a box also suppresses those of other classes.
pub fn suppress(candidates: Vec<Detection>) -> Vec<Detection> {
    let mut kept: Vec<Detection> = Vec::new();
    for candidate in by_falling_score(candidates) {
        if kept.len() < MOST_DETECTIONS && !kept.iter().any(|it| it.area.overlaps(candidate.area)) {
            kept.push(candidate);
        }
    }
    kept
}

/// Frigate makes integers of these numbers, and fails on any that is not finite.
fn by_falling_score(mut candidates: Vec<Detection>) -> impl Iterator<Item = Detection> {
    candidates.retain(|it| {
        [it.class, it.score].iter().chain(&it.area.corners()).all(|it| it.is_finite())
    });
    candidates.sort_by(|one, other| other.score.total_cmp(&one.score));
    candidates.into_iter()
}
