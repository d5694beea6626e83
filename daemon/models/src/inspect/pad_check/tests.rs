//! The check against made-up models, whose answers are known for every size.

use std::iter::zip;

use pillion_engine::{Context, Job};
use pillion_protocol::{DType, Result, fail};
use pillion_tensor::signature::{Port, Signature};
use pillion_tensor::{Layout, PaddedAxis, Padding, Tensor};

use super::{BatchCheck, Checked};

/// Along one axis, a model takes every `stride`th value, and gives it `repeats` times.
#[derive(Clone, Copy, Debug)]
struct Sampling {
    stride: usize,
    /// Added to a length before it is divided.
    rounding: usize,
    repeats: usize,
    takes_only_multiples: bool,
}

/// From bytes of `[1, H, W]` to a sample of them, with its last two axes swapped.
#[derive(Clone, Copy, Debug)]
struct Sampler([Sampling; 2]);

impl Sampling {
    const ALL: Self = Self { stride: 1, rounding: 0, repeats: 1, takes_only_multiples: false };

    fn places(self, length: usize) -> Result<Vec<usize>> {
        if self.takes_only_multiples && !length.is_multiple_of(self.stride) {
            fail!(ModelError, "{length} is no multiple of the stride");
        }
        let count = (length + self.rounding) / self.stride * self.repeats;
        Ok((0..count).map(|at| at / self.repeats * self.stride).collect())
    }
}

impl Sampler {
    fn answer(self, x: &Tensor) -> Result<Tensor> {
        let (shape, bytes) = (&x.layout.shape, &x.data.to_vec());
        let (down, across) = (self.0[0].places(shape[1])?, self.0[1].places(shape[2])?);
        let column = |left| down.iter().map(move |top| bytes[top * shape[2] + left]);
        let y: Vec<u8> = across.iter().copied().flat_map(column).collect();
        Tensor::from_bytes(Layout::new(DType::UInt8, &[1, across.len(), down.len()]), &y)
    }

    fn check(mut self, buckets: [Vec<usize>; 2]) -> Checked<Padding> {
        let port = |name| Port::described(name, Some(DType::UInt8), Some(&[-1; 3])).unwrap();
        let signature = Signature { inputs: vec![port("x")], outputs: vec![port("y")] };
        let axis =
            |(axis, buckets)| PaddedAxis { axis, buckets, inputs: vec![0], shortest: 1, step: 1 };
        let axes = zip(1.., buckets).map(axis).collect();
        let padding = Padding { axes, fills: vec![Some(vec![9])], trims: Vec::new(), mask: None };
        super::check(&mut BatchCheck::new(&mut self, &signature, false), padding)
    }
}

impl Context for Sampler {
    fn enqueue(&mut self, job: &mut Job, outputs: &mut Vec<Tensor>) -> Result<()> {
        self.answer(&job.inputs[0]).map(|y| outputs.push(y))
    }
}

/// Pads a request to any buckets that hold it, and compares. Gives whether it is one that is padded.
fn try_request(model: Sampler, padding: &Padding, random: &mut fastrand::Rng) -> bool {
    let [height, width] = [0, 1].map(|at| random.usize(1..=padding.axes[at].last_bucket()));
    let bytes: Vec<u8> = (0..height * width).map(|_| random.u8(10..)).collect();
    let x = Tensor::from_bytes(Layout::new(DType::UInt8, &[1, height, width]), &bytes).unwrap();
    let Some((lengths, own)) = padding.measure(std::slice::from_ref(&x)) else { return false };
    let mut larger = padding.all_buckets();
    larger.retain(|buckets| zip(buckets, &own).all(|(bucket, own)| bucket >= own));
    let buckets = random.choice(larger).unwrap();

    let padded = Tensor::zeros(padding.lengthen(0, &x.layout, buckets)).unwrap();
    padded.copy_from(&x).unwrap();
    let (all, expected) = (model.answer(&padded).unwrap(), model.answer(&x).unwrap());
    let cut = Tensor::zeros(padding.trim(0, &all.layout, buckets, lengths).unwrap()).unwrap();
    cut.copy_from(&all).unwrap();
    assert_eq!(cut.layout, expected.layout, "{model:?} {padding:?}");
    assert_eq!(cut.data.to_vec(), expected.data.to_vec(), "{model:?} {padding:?}");
    true
}

#[test]
fn whatever_passes_gives_each_request_its_plain_answer() {
    let mut random = fastrand::Rng::with_seed(1);
    let (mut padded, mut refused) = (0, 0);
    for _ in 0..150 {
        let model = Sampler([(); 2].map(|()| {
            let stride = random.usize(1..=5);
            let repeats = if random.u8(..6) == 0 { 2 } else { 1 };
            let takes_only_multiples = repeats == 1 && random.u8(..5) == 0;
            Sampling { stride, rounding: random.usize(..stride), repeats, takes_only_multiples }
        }));
        let is_round = random.bool();
        let buckets = model.0.map(|Sampling { stride, .. }| match is_round {
            true => vec![4 * stride, 6 * stride],
            false => vec![random.usize(2..12), random.usize(12..30)],
        });
        let is_fraction = model.0.iter().all(|it| it.stride == 1 || it.repeats == 1);
        match model.check(buckets) {
            Ok(padding) => {
                padded += (0..20).filter(|_| try_request(model, &padding, &mut random)).count();
            }
            Err(reason) => {
                assert!(!(is_round && is_fraction), "{model:?}: {reason}");
                refused += 1;
            }
        }
    }
    assert!(padded > 400 && refused > 20, "{padded} {refused}");
}

#[test]
fn a_last_bucket_that_suggests_another_stride_is_refused() {
    let model = Sampler([Sampling { stride: 32, ..Sampling::ALL }, Sampling::ALL]);
    assert_eq!(model.check([vec![320], vec![4]]).unwrap().axes[0].shortest, 32);
    let reason = model.check([vec![330], vec![4]]).unwrap_err();
    assert!(reason.contains("a multiple of the stride"), "{reason}");
}

#[test]
fn an_axis_that_stays_the_same_within_each_bucket_is_trimmed_too() {
    let model = Sampler([Sampling { stride: 8, rounding: 7, ..Sampling::ALL }, Sampling::ALL]);
    let padding = model.check([vec![8, 16], vec![4]]).unwrap();
    let all = Layout::new(DType::UInt8, &[1, 4, 2]);
    assert_eq!(padding.trim(0, &all, [16, 4, 0, 0], [8, 3, 0, 0]).unwrap().shape[..], [1, 3, 1]);
}
