//! The inputs that tell a model a request's marks.

use pillion_protocol::{DType, Result, error, fail, strings};
use pillion_tensor::signature::Port;
use pillion_tensor::{Layout, Tensor};

use super::marks::{Id, Marks};
use crate::ports;
use crate::proto::sequence_batching::{self, ControlInput, Signal};

const ID_TYPES: [DType; 5] =
    [DType::UInt64, DType::Int64, DType::UInt32, DType::Int32, DType::Bytes];

pub struct Control {
    pub name: String,
    pub(super) signal: Signal,
    /// Of one element.
    pub(super) layout: Layout,
    /// Empty for the correlation id.
    false_true: Vec<Vec<u8>>,
}

impl Control {
    pub(super) fn new(ControlInput { name, control }: &ControlInput, rank: usize) -> Result<Self> {
        let [control] = &control[..] else {
            fail!(ModelError, "expected one `control`, got {}", control.len());
        };
        let sequence_batching::Control {
            int32_false_true, fp32_false_true, bool_false_true, ..
        } = control;
        let kinds: [(_, Vec<Vec<u8>>); 3] = [
            (DType::Int32, int32_false_true.iter().map(|it| it.to_le_bytes().into()).collect()),
            (DType::Float32, fp32_false_true.iter().map(|it| it.to_le_bytes().into()).collect()),
            (DType::Bool, bool_false_true.iter().map(|&it| vec![it.into()]).collect()),
        ];
        let mut given: Vec<_> = kinds.into_iter().filter(|(_, it)| !it.is_empty()).collect();
        let (dtype, false_true) = match (control.kind(), given.pop(), given.len()) {
            (Signal::ControlSequenceCorrid, values, _) => {
                let dtype = ports::dtype(control.data_type).filter(|it| ID_TYPES.contains(it));
                let expected =
                    "a `data_type` of 32 or 64 bit integers or of strings, and no values";
                let dtype = dtype.filter(|_| values.is_none());
                (dtype.ok_or_else(|| error!(ModelError, "expected {expected}"))?, Vec::new())
            }
            (_, Some((dtype, values)), 0) if values.len() == 2 => (dtype, values),
            _ => fail!(
                ModelError,
                "expected two values in one of `int32_false_true`, `fp32_false_true` and \
                 `bool_false_true`"
            ),
        };
        let layout = Layout::new(dtype, &vec![1; rank]);
        Ok(Self { name: name.clone(), signal: control.kind(), layout, false_true })
    }

    /// A model may take it with any number of axes.
    pub(super) fn fit(&mut self, port: &Port) -> Result<()> {
        let rank = port.shape.as_ref().map_or(self.layout.shape.len(), Vec::len);
        self.layout = Layout::new(self.layout.dtype, &vec![1; rank]);
        port.check(&self.layout)
    }

    pub fn tensor(&self, id: &Id, marks: &Marks) -> Result<Tensor> {
        let (layout, mut bytes) = (self.layout.clone(), Vec::new());
        match (self.signal, id, layout.dtype.size()) {
            (Signal::ControlSequenceStart, ..) => bytes.extend(self.flag(marks.starts)),
            (Signal::ControlSequenceEnd, ..) => bytes.extend(self.flag(marks.ends)),
            (Signal::ControlSequenceReady, ..) => bytes.extend(self.flag(true)),
            (_, Id::Number(number), Some(size)) => bytes.extend(&number.to_le_bytes()[..size]),
            (_, Id::Text(text), None) => strings::push(&mut bytes, text.as_bytes())?,
            _ => fail!(
                InvalidRequest,
                "sequence batching control {:?} expects {}, which the `sequence_id` {id} is not",
                self.name,
                ports::kserve_name(Some(layout.dtype))
            ),
        }
        Tensor::from_bytes(layout, &bytes)
    }

    fn flag(&self, value: bool) -> &[u8] {
        &self.false_true[usize::from(value)]
    }
}
