//! The `preprocess` setting, and what it means for one model's inputs.

use itertools::Itertools;
use pillion_onnx::frames::{AxisOrder, FrameSteps};
use pillion_protocol::{Result, fail};
use pillion_tensor::signature::{Axis, Port, Signature, find_port};
use pillion_tensor::values;
use serde::{Deserialize, Deserializer, de};

const CHANNELS: usize = 256;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as { mean = 127.5, std = 127.5 }")]
pub struct Preprocess {
    input: Option<String>,
    mean: Option<Numbers>,
    scale: Option<Numbers>,
    std: Option<Numbers>,
    layout: Option<AxisOrder>,
    #[serde(default)]
    swap_rb: bool,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(untagged, expecting = "expected a number, or a list with one for each channel")]
enum Numbers {
    All(f32),
    ByChannel(Vec<f32>),
}

impl Numbers {
    fn as_slice(&self) -> &[f32] {
        match self {
            Self::All(number) => std::slice::from_ref(number),
            Self::ByChannel(numbers) => numbers,
        }
    }
}

/// Refuses what is wrong for every model.
pub(super) fn checked<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Preprocess>, D::Error> {
    let preprocess = Preprocess::deserialize(deserializer)?;
    preprocess.check().map(|()| Some(preprocess)).map_err(de::Error::custom)
}

impl Preprocess {
    fn check(&self) -> Result<(), String> {
        if self.scale.is_some() && self.std.is_some() {
            return Err("give `scale` or `std`, not both".into());
        }
        for (key, numbers) in self.numbers() {
            let numbers = numbers.as_slice();
            if !(1..=CHANNELS).contains(&numbers.len()) {
                return Err(format!("`{key}` takes 1 to {CHANNELS} numbers"));
            }
            if let Some(number) = numbers.iter().find(|number| !number.is_finite()) {
                return Err(format!("`{key}` must be finite as a float32, got {number}"));
            }
            if key == "std" && !numbers.iter().all(|number| number.is_normal()) {
                return Err("`std` must not be zero, as frames are divided by it".into());
            }
        }
        Ok(())
    }

    fn numbers(&self) -> impl Iterator<Item = (&'static str, &Numbers)> {
        let all = [("mean", &self.mean), ("scale", &self.scale), ("std", &self.std)];
        all.into_iter().filter_map(|(key, numbers)| Some((key, numbers.as_ref()?)))
    }

    /// For numbers that were copied from a recipe which divides by 255 first.
    pub fn warning(&self) -> Option<&'static str> {
        let are_fractions = |numbers: &Option<Numbers>| {
            let is_fraction = |&number: &f32| 0.0 < number && number < 1.0;
            numbers.as_ref().is_some_and(|numbers| numbers.as_slice().iter().all(is_fraction))
        };
        (are_fractions(&self.mean) && are_fractions(&self.std)).then_some(
            "preprocess: `mean` and `std` look meant for values from 0 to 1, but frames hold 0 to \
             255; multiply both by 255",
        )
    }

    pub fn resolve(&self, signature: &Signature) -> Result<FrameSteps> {
        let port = self.port(&signature.inputs)?;
        let (Some(axes), true) = (image_axes(port), holds_floats(port)) else {
            let wanted = if holds_floats(port) { "have 4 axes" } else { "hold floats" };
            fail!(InvalidRequest, "the input must {wanted}, but it is {}", port.spec());
        };
        let is_few = |axis: &Axis| matches!(axis, Axis::Fixed(1..=4));
        if self.layout.is_none() && !is_few(&axes[1]) && is_few(&axes[3]) {
            fail!(
                InvalidRequest,
                "input {} seems to have its channels last; set `layout` to \"nhwc\", or to \
                 \"nchw\" if it has not",
                port.spec()
            );
        }
        let layout = self.layout.unwrap_or_default();
        let list = |numbers: &Option<Numbers>| numbers.as_ref().map(|it| it.as_slice().to_vec());
        Ok(FrameSteps {
            input: port.name.clone(),
            layout,
            channels: self.channels(port, &axes[layout.channel_axis()], layout)?,
            swaps_red_and_blue: self.swap_rb,
            mean: list(&self.mean),
            scale: list(&self.scale),
            std: list(&self.std),
        })
    }

    fn port<'a>(&self, ports: &'a [Port]) -> Result<&'a Port> {
        if let Some(name) = &self.input {
            return Ok(&ports[find_port(ports, "input", name, 0)?]);
        }
        let is_image = |port: &&Port| holds_floats(port) && image_axes(port).is_some();
        let images: Vec<_> = ports.iter().filter(is_image).collect();
        let specs = ports.iter().map(Port::spec).join(", ");
        match (&images[..], ports) {
            (&[only], _) | (_, [only]) => Ok(only),
            ([], _) => {
                fail!(InvalidRequest, "no input holds floats on 4 axes; the inputs are [{specs}]")
            }
            _ => fail!(
                InvalidRequest,
                "several inputs could take frames, so name one with `input`; the inputs are {specs}"
            ),
        }
    }

    /// `None` if the model leaves their number free, and so does the setting.
    fn channels(&self, port: &Port, axis: &Axis, layout: AxisOrder) -> Result<Option<usize>> {
        let mut known = match *axis {
            Axis::Fixed(count) => {
                let (spec, axis) = (port.spec(), layout.channel_axis());
                Some((count, format!("input {spec} has {count} on axis {axis}")))
            }
            Axis::Free(_) => None,
        };
        for (key, numbers) in self.numbers() {
            let Numbers::ByChannel(numbers) = numbers else { continue };
            let given = numbers.len();
            let (count, reason) =
                known.get_or_insert_with(|| (given, format!("`{key}` is for {given}")));
            if given != *count {
                fail!(InvalidRequest, "`{key}` is for {given} channels, but {reason}");
            }
        }
        match known {
            Some((count, reason)) if self.swap_rb && !matches!(count, 3 | 4) => {
                fail!(InvalidRequest, "`swap_rb` needs 3 or 4 channels, but {reason}")
            }
            Some((count, _)) => Ok(Some(count)),
            None => Ok(self.swap_rb.then_some(3)),
        }
    }
}

fn holds_floats(port: &Port) -> bool {
    port.dtype.is_some_and(values::is_float)
}

fn image_axes(port: &Port) -> Option<&[Axis; 4]> {
    port.shape.as_deref()?.try_into().ok()
}
