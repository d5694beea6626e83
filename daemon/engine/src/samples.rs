//! Made-up inputs for a model that we know only by its signature.

use pillion_protocol::{DType, Result};
use pillion_tensor::signature::{IndexedAxis, Port, Signature};
use pillion_tensor::{Layout, Tensor, memory_error, values};

/// For free axes, in the order tried. Image models often need a multiple of 32, or one exact size.
const LENGTHS: [usize; 9] = [16, 32, 64, 224, 256, 512, 640, 3, 1];
const ROW_BYTES: usize = 128 << 20;
/// Values repeat after this many, so that a large input is quick to make. It is prime, so that no
/// axis lines up with it.
const PERIOD: usize = 65_521;

/// The range that a row's values are drawn from.
#[derive(Clone, Copy)]
pub struct Distribution {
    floats: (f64, f64),
    integers: (i64, i64),
}

/// Far apart in sign and scale, so that one row shows in another's answer if it can.
pub const DISTRIBUTIONS: [Distribution; 6] = [
    Distribution { floats: (-1.0, 1.0), integers: (1, 1) },
    Distribution { floats: (0.0, 255.0), integers: (0, 100) },
    Distribution { floats: (0.001, 0.01), integers: (0, 1) },
    Distribution { floats: (-30.0, -10.0), integers: (1, 1) },
    Distribution { floats: (0.5, 1.0), integers: (1, 3) },
    Distribution { floats: (-4.0, 4.0), integers: (-100, -1) },
];

/// Their integers are 0 or 1, which no unchecked index or shape turns into a GPU's fault.
pub(crate) const SAFE_ON_GPU: [Distribution; 4] = [
    DISTRIBUTIONS[0],
    Distribution { floats: (0.0, 4.0), integers: (0, 1) },
    Distribution { floats: (0.0, 255.0), integers: (0, 1) },
    DISTRIBUTIONS[2],
];

/// A mask with no holes, and one with many.
pub const FOR_MASKS: [Distribution; 2] = [DISTRIBUTIONS[0], DISTRIBUTIONS[2]];

pub const NOT_A_NUMBER: Distribution =
    Distribution { floats: (f64::NAN, f64::NAN), integers: (1, 1) };

/// For comparing two engines. No mask has holes, and no float is too large for float16.
pub fn for_answers(layouts: &[Layout]) -> [Distribution; 3] {
    let integers = if layouts.len() == 1 { (0, 1) } else { (1, 1) };
    let are_pixels = layouts.iter().all(|layout| layout.dtype == DType::UInt8);
    let ranges =
        if are_pixels { [(0.0, 255.0); 3] } else { [(0.1, 1.0), (-1.0, 1.0), (-3.0, 3.0)] };
    ranges.map(|floats| Distribution { floats, integers })
}

/// Shapes of one row that the model may accept, the likeliest first.
pub fn one_row_layouts(signature: &Signature) -> Vec<Vec<Layout>> {
    let with_length = |length: usize| {
        let one_row = |port: &Port| {
            port.layout(|axis, _| {
                Some(if port.batch_axis.get() == Some(axis) { 1 } else { length })
            })
        };
        let layouts: Vec<_> = signature.inputs.iter().map(one_row).collect::<Option<_>>()?;
        let bytes: usize = layouts.iter().map(|layout| layout.size().ok()).sum::<Option<_>>()?;
        (bytes <= ROW_BYTES).then_some(layouts)
    };
    let mut all: Vec<_> = LENGTHS.into_iter().filter_map(with_length).collect();
    all.dedup();
    all
}

/// One row, of the shapes at this place in [`one_row_layouts`]. Its values are always the same.
pub fn nth(signature: &Signature, at: usize) -> Option<Vec<Tensor>> {
    let mut random = fastrand::Rng::with_seed(1);
    make(signature, one_row_layouts(signature).get(at)?, DISTRIBUTIONS[0], &mut random).ok()
}

pub fn make(
    signature: &Signature,
    layouts: &[Layout],
    distribution: Distribution,
    random: &mut fastrand::Rng,
) -> Result<Vec<Tensor>> {
    let mut tensors = Vec::new();
    for (port, layout) in signature.inputs.iter().zip(layouts) {
        let bound = port.indexes.iter().map(|indexed| match *indexed {
            IndexedAxis::Fixed(length) => length,
            IndexedAxis::OfInput { input, axis } => layouts[input].shape[axis],
        });
        let (bound, Distribution { floats, integers }) = (bound.min(), distribution);
        let mut value = |position: usize| match (bound, layout.dtype) {
            (Some(bound), _) => random.usize(..bound.max(1)) as f64,
            (None, DType::UInt8) => f64::from(random.u8(..=floats.1.abs().max(1.0) as u8)),
            (None, dtype) if values::is_float(dtype) => {
                floats.0 + random.f64() * (floats.1 - floats.0)
            }
            // Beside other inputs this may be a mask, which is never negative and lets something by.
            _ if layouts.len() > 1 && position == 0 => integers.1.abs() as f64,
            _ if layouts.len() > 1 => random.i64(integers.0..=integers.1).abs() as f64,
            _ => random.i64(integers.0..=integers.1) as f64,
        };
        let pattern: Vec<u8> = (0..layout.elements().min(PERIOD))
            .flat_map(|position| values::encode(layout.dtype, value(position)))
            .collect();
        let tensor = Tensor::zeros(layout.clone())?;
        tensor.data.fill(&pattern).map_err(memory_error)?;
        tensors.push(tensor);
    }
    Ok(tensors)
}
