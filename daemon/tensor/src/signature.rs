//! What a model takes and gives.

use pillion_protocol::{DType, ModelInfo, Result, TensorSpec, fail, limits, wire};
use serde::{Deserialize, Serialize};

use super::{Layout, LeftOut, Tensor};

/// The most bytes of an input with no batch axis that are compared with other requests'.
pub const COMPARED_BYTES: usize = 64 << 10;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Signature {
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
}

/// One input or output.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Port {
    pub name: String,
    /// `None` takes every type.
    pub dtype: Option<DType>,
    /// `None` takes every rank.
    pub shape: Option<Vec<Axis>>,
    /// The engine must not use it in memory that a client can write.
    pub private: bool,
    /// Its values index each of these axes.
    pub indexes: Vec<IndexedAxis>,
    /// The largest magnitude in it that the engine computes with exactly, if there is one.
    pub exact_up_to: Option<u64>,
    pub batch_axis: BatchAxis,
    /// It is a scalar input, for which the shape `[1]` gives the same answers.
    pub may_have_an_axis: bool,
    /// Present if it is an input that a request may leave out.
    pub left_out: Option<LeftOut>,
}

/// Where a tensor has its rows. It is the first axis unless the check at load has found otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum BatchAxis {
    At(usize),
    /// All the requests of a batch have the same values in it.
    Absent,
}

impl Default for BatchAxis {
    fn default() -> Self {
        Self::FIRST
    }
}

impl BatchAxis {
    pub const FIRST: Self = Self::At(0);

    pub fn get(self) -> Option<usize> {
        match self {
            Self::At(axis) => Some(axis),
            Self::Absent => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Axis {
    Fixed(usize),
    /// With the model's name for it, if any.
    Free(Option<String>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IndexedAxis {
    Fixed(usize),
    OfInput { input: usize, axis: usize },
}

impl Port {
    pub fn named(name: impl Into<String>) -> Self {
        Self { name: name.into(), ..Self::default() }
    }

    /// Of a tensor that a user describes, with -1 for a free axis.
    pub fn described(name: &str, dtype: Option<DType>, shape: Option<&[i64]>) -> Result<Self> {
        if name.is_empty() || name.len() > limits::NAME_BYTES {
            let (limit, len) = (limits::NAME_BYTES, name.len());
            fail!(InvalidRequest, "a tensor's name has 1 to {limit} bytes, got {len}");
        }
        let is_wrong =
            |shape: &&[i64]| shape.len() > limits::RANK || shape.iter().any(|&axis| axis < -1);
        if let Some(shape) = shape.filter(is_wrong) {
            let limit = limits::RANK;
            fail!(
                InvalidRequest,
                "{name:?}: expected up to {limit} axes, each a length or -1, got {shape:?}"
            );
        }
        let axis = |&length: &i64| usize::try_from(length).map_or(Axis::Free(None), Axis::Fixed);
        let shape = shape.map(|shape| shape.iter().map(axis).collect());
        Ok(Self { dtype, shape, ..Self::named(name) })
    }

    /// For what only passes it on: the checks and any default are those of the model behind.
    pub fn passed_on(&self) -> Self {
        let left_out = self.left_out.as_ref().map(|_| LeftOut::Absent);
        Self { dtype: self.dtype, shape: self.shape.clone(), left_out, ..Self::named(&self.name) }
    }

    /// Whether the daemon reads its values.
    pub fn is_checked(&self) -> bool {
        self.private || !self.indexes.is_empty() || self.exact_up_to.is_some()
    }

    /// Whether so many bytes of it decide which requests share a batch, and so must not change.
    pub fn is_compared(&self, len: usize) -> bool {
        self.batch_axis == BatchAxis::Absent && len <= COMPARED_BYTES
    }

    pub fn rows(&self, layout: &Layout) -> Option<usize> {
        layout.shape.get(self.batch_axis.get()?).copied()
    }

    pub fn with_rows(&self, layout: &Layout, rows: usize) -> Layout {
        self.batch_axis.get().map_or_else(|| layout.clone(), |axis| layout.with_axis(axis, rows))
    }

    pub fn is_free(&self, axis: usize) -> bool {
        matches!(self.shape.as_ref().and_then(|shape| shape.get(axis)), Some(Axis::Free(_)))
    }

    pub fn accepts(&self, layout: &Layout) -> bool {
        let fits = |(axis, &length): (&Axis, &usize)| match axis {
            Axis::Fixed(fixed) => *fixed == length,
            Axis::Free(_) => true,
        };
        let fits_shape = |axes: &Vec<Axis>| {
            axes.len() == layout.shape.len() && axes.iter().zip(&layout.shape).all(fits)
        };
        self.dtype.is_none_or(|dtype| dtype == layout.dtype)
            && self.shape.as_ref().is_none_or(fits_shape)
    }

    pub fn check(&self, layout: &Layout) -> Result<()> {
        if !self.accepts(layout) {
            let spec = self.spec();
            let dtype = spec.dtype.unwrap_or(layout.dtype);
            let shape = spec.shape.map(|shape| format!(" {shape:?}")).unwrap_or_default();
            fail!(InvalidRequest, "expected {dtype}{shape}, got {layout}");
        }
        Ok(())
    }

    /// Its layout when `free` gives the length of each free axis, if that settles it.
    pub fn layout(&self, free: impl Fn(usize, Option<&str>) -> Option<usize>) -> Option<Layout> {
        let length = |(index, axis): (usize, &Axis)| match axis {
            Axis::Fixed(length) => Some(*length),
            Axis::Free(name) => free(index, name.as_deref()),
        };
        let shape = self.shape.as_ref()?.iter().enumerate().map(length).collect::<Option<_>>()?;
        Some(Layout { dtype: self.dtype?, shape })
    }

    pub fn spec(&self) -> TensorSpec {
        let length = |axis: &Axis| match axis {
            Axis::Fixed(length) => *length as i64,
            Axis::Free(_) => -1,
        };
        let shape = self.shape.as_ref().map(|axes| axes.iter().map(length).collect());
        let name = |axis: &Axis| match axis {
            Axis::Free(Some(name)) => {
                name[..name.floor_char_boundary(limits::NAME_BYTES)].to_owned()
            }
            _ => String::new(),
        };
        let names = self.shape.iter().flatten().map(name).collect();
        wire::TensorSpec::describe(self.name.clone(), self.dtype, shape, names)
    }
}

impl Signature {
    /// For a model that has no file. Its fingerprint is that of `content`.
    pub fn describe(&self, name: &str, engine: &str, content: &str) -> ModelInfo {
        let mut info = ModelInfo::default();
        (info.name, info.engine) = (name.into(), engine.into());
        info.inputs = self.inputs.iter().map(Port::spec).collect();
        info.outputs = self.outputs.iter().map(Port::spec).collect();
        info.fingerprint = fingerprint(blake3::hash(content.as_bytes()).as_bytes());
        info
    }

    /// Those of the first input that has a batch axis.
    pub fn rows<'a>(&self, inputs: impl IntoIterator<Item = &'a Layout>) -> Option<usize> {
        let mut inputs = self.inputs.iter().zip(inputs);
        let (port, layout) = inputs.find(|(port, _)| port.batch_axis != BatchAxis::Absent)?;
        port.rows(layout)
    }

    /// Those of `inputs` that have no batch axis, each with its port.
    pub fn unbatched<'a>(
        &'a self,
        inputs: &'a [Tensor],
    ) -> impl Iterator<Item = (&'a Port, &'a Tensor)> {
        self.inputs.iter().zip(inputs).filter(|(port, _)| port.batch_axis == BatchAxis::Absent)
    }

    /// Each named axis of the inputs: its name, its input, and its length in `layouts`.
    pub fn named_axes<'a>(
        &'a self,
        layouts: impl Iterator<Item = &'a Layout>,
    ) -> impl Iterator<Item = (&'a str, &'a Port, usize)> {
        self.inputs.iter().zip(layouts).flat_map(|(port, layout)| {
            let axes = port.shape.iter().flatten().zip(&layout.shape);
            axes.filter_map(move |(axis, &length)| match axis {
                Axis::Free(Some(name)) => Some((name.as_str(), port, length)),
                _ => None,
            })
        })
    }

    /// Fails if axes of one name differ in length. Exporters reuse names loosely, so this only
    /// explains a run that has failed.
    pub fn check_named_axes<'a>(&'a self, layouts: impl Iterator<Item = &'a Layout>) -> Result<()> {
        let mut first_seen = std::collections::HashMap::new();
        for (name, port, length) in self.named_axes(layouts) {
            let (first, expected) = *first_seen.entry(name).or_insert((port, length));
            if length != expected && !std::ptr::eq(first, port) {
                fail!(
                    InvalidRequest,
                    "input {:?}: expected axis {name:?} to be {expected} as in input {:?}, got {length}",
                    port.name,
                    first.name
                );
            }
        }
        Ok(())
    }
}

pub fn fingerprint(digest: &[u8; 32]) -> u64 {
    u64::from_le_bytes(digest.as_chunks().0[0]).max(1)
}

/// The index of the port called `name`. `likely` is tried first.
pub fn find_port(ports: &[Port], role: &str, name: &str, likely: usize) -> Result<usize> {
    if ports.get(likely).is_some_and(|port| port.name == name) {
        return Ok(likely);
    }
    if let Some(index) = ports.iter().position(|port| port.name == name) {
        return Ok(index);
    }
    let names: Vec<_> = ports.iter().map(|port| &port.name).collect();
    fail!(InvalidRequest, "the model has no {role} {name:?}; its {role}s are {names:?}")
}
