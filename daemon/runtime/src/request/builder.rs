//! Checks a request against its model, once, as its source names each tensor.

use std::mem::take;
use std::sync::Arc;

use pillion_memory::Span;
use pillion_protocol::{DType, Result, fail, limits, shape, strings};
use pillion_scheduler::Urgency;
use pillion_tensor::signature::{Port, Signature, find_port};
use pillion_tensor::{Layout, Tensor, about, memory_error};
use smallvec::SmallVec;

use super::checks::{Checked, check_alignment, shrunk};
use super::shared::Shared;
use super::sink::{Asked, ResponseSink, Ticket};
use super::state::{Request, RequestPool, Spare};

pub enum Data<'a> {
    Shared(Span),
    Inline(&'a [u8]),
}

pub struct RequestBuilder<'a> {
    signature: &'a Arc<Signature>,
    /// Its lists are filled again.
    spare: Option<Spare>,
    /// In the order named.
    inputs: Vec<Tensor>,
    /// For each of the signature's inputs, its place in `inputs`.
    places: SmallVec<[Option<u16>; 16]>,
    sources: Vec<(usize, Span)>,
    outputs: Vec<Asked>,
    pub parameters: Option<Arc<str>>,
    private_bytes: usize,
    private_budget: usize,
}

impl<'a> RequestBuilder<'a> {
    /// `private_budget` bounds the copies that the request may hold. `spare` is an emptied one of
    /// the same caller's.
    pub fn new(
        signature: &'a Arc<Signature>,
        private_budget: usize,
        mut spare: Option<Spare>,
    ) -> Self {
        let lists = spare.as_mut().and_then(|spare| Arc::get_mut(&mut spare.0)).map(|request| {
            (take(&mut request.inputs), take(&mut request.sources), take(&mut request.outputs))
        });
        let (inputs, sources, outputs) = lists.unwrap_or_default();
        let places = SmallVec::from_elem(None, signature.inputs.len());
        Self {
            signature,
            spare,
            inputs,
            places,
            sources,
            outputs,
            parameters: None,
            private_bytes: 0,
            private_budget,
        }
    }

    /// For a request that the daemon makes on behalf of another.
    pub fn derived(signature: &'a Arc<Signature>) -> Self {
        Self::new(signature, limits::PRIVATE_BYTES, None)
    }

    /// Adds an input that the daemon holds.
    pub fn tensor(&mut self, name: &str, Tensor { layout, data }: Tensor) -> Result<()> {
        self.input(name, layout, Data::Shared(data))
    }

    pub fn input(&mut self, name: &str, layout: Layout, data: Data<'_>) -> Result<()> {
        let ports = &self.signature.inputs;
        let index = find_port(ports, "input", name, self.inputs.len())?;
        // It has been left out of the request that this one is made for.
        if layout.is_absent() && (ports[index].left_out.is_some() || !ports[index].accepts(&layout))
        {
            return Ok(());
        }
        if self.places[index].replace(self.inputs.len() as u16).is_some() {
            fail!(InvalidRequest, "input {name:?} is given twice");
        }
        let tensor = self.admit(index, layout, data);
        self.inputs.push(tensor.map_err(|error| about(format_args!("input {name:?}"), error))?);
        Ok(())
    }

    /// With no call to this, the request asks for every output.
    pub fn output(
        &mut self,
        name: &str,
        place: Option<Span>,
        expected: Option<Layout>,
    ) -> Result<()> {
        let ports = &self.signature.outputs;
        let index = find_port(ports, "output", name, self.outputs.len())?;
        if self.outputs.iter().any(|asked| asked.index == index) {
            fail!(InvalidRequest, "output {name:?} is asked for twice");
        }
        let asked = Asked { index, place, expected };
        check_output(&ports[index], &asked)
            .map_err(|error| about(format_args!("output {name:?}"), error))?;
        self.outputs.push(asked);
        Ok(())
    }

    /// After success, `sink` is owed an answer, and then the request goes to any `pool`.
    pub fn finish(
        mut self,
        sink: &Arc<impl ResponseSink + 'static>,
        ticket: Ticket,
        urgency: Urgency,
        inline_limit: usize,
        pool: Option<&Arc<RequestPool>>,
    ) -> Result<Shared> {
        if self.inputs.len() < self.places.len() {
            self.fill_in()?;
        }
        let Self {
            signature,
            spare,
            mut inputs,
            places,
            sources,
            mut outputs,
            parameters,
            private_bytes,
            ..
        } = self;
        put_in_order(&mut inputs, |index| places[index].unwrap_or_default().into());
        let checked = Checked::unless_on_a_gpu(signature, &inputs)?;
        check_overlap(signature, &inputs, &outputs)?;
        if outputs.is_empty() {
            let all = 0..signature.outputs.len();
            outputs.extend(all.map(|index| Asked { index, place: None, expected: None }));
        }
        // However many outputs there are, the reply must fit in a frame.
        let room =
            (limits::FRAME_BYTES / 4 / outputs.len().max(1)).min(limits::INLINE_TENSOR_BYTES);

        let new = || Arc::new(Request::empty(signature, sink.clone(), urgency));
        let mut owner = spare.map_or_else(new, |Spare(spare)| spare);
        let request = Arc::get_mut(&mut owner).expect("nothing else refers to a spare");
        if !Arc::ptr_eq(&request.signature, signature) {
            request.signature = signature.clone();
        }
        (request.inputs, request.sources, request.outputs) = (inputs, sources, outputs);
        (request.checked, request.inline_limit) = (checked, inline_limit.min(room));
        request.parameters = parameters;
        request.begin(Ticket { private_bytes, ..ticket }, urgency, pool)?;
        Ok(Shared(owner))
    }

    /// Adds the inputs that were left out, if they may be.
    #[cold]
    fn fill_in(&mut self) -> Result<()> {
        let rows = self.inputs.first().and_then(|input| input.layout.rows()).unwrap_or(1);
        for (port, place) in self.signature.inputs.iter().zip(&mut self.places) {
            match (&port.left_out, &place) {
                (_, Some(_)) => {}
                (None, _) => fail!(InvalidRequest, "input {} is missing", port.spec()),
                (Some(left_out), _) => {
                    *place = Some(self.inputs.len() as u16);
                    self.inputs.push(left_out.tensor(port.dtype, rows)?);
                }
            }
        }
        Ok(())
    }

    fn admit(&mut self, index: usize, mut layout: Layout, data: Data<'_>) -> Result<Tensor> {
        let port = &self.signature.inputs[index];
        let len = match &data {
            Data::Shared(span) => span.len(),
            Data::Inline(bytes) => bytes.len(),
        };
        if port.may_have_an_axis && layout.shape[..] == [1] {
            layout.shape.clear();
        }
        port.check(&layout)?;
        let is_private = port.private || port.is_compared(len) || layout.dtype == DType::Bytes;
        shape::check_len(layout.dtype, &layout.shape, len)?;
        if let Data::Shared(span) = &data {
            check_alignment(span, layout.dtype)?;
        }
        let data = match data {
            Data::Shared(span) if span.gpu().is_some() => {
                if layout.dtype == DType::Bytes {
                    fail!(
                        InvalidRequest,
                        "byte strings cannot lie on a GPU; put them in host memory"
                    );
                }
                // An engine's thread fetches it, since this one must not wait for a GPU.
                self.reserve(if port.is_checked() { len } else { 0 })?;
                span
            }
            Data::Shared(span) if !is_private => span,
            Data::Shared(span) => {
                self.reserve(len)?;
                let copy = span.to_private().map_err(memory_error)?;
                span.is_intact().then_some(()).ok_or_else(shrunk)?;
                self.sources.push((index, span));
                copy
            }
            Data::Inline(_) if len > limits::INLINE_TENSOR_BYTES => fail!(
                InvalidRequest,
                "an inline tensor has at most {} bytes, got {len}; put it in a region",
                limits::INLINE_TENSOR_BYTES
            ),
            Data::Inline(bytes) => {
                self.reserve(len)?;
                Span::private_from(bytes).map_err(memory_error)?
            }
        };
        if layout.dtype == DType::Bytes {
            strings::split(&data.to_vec(), layout.elements())?;
        }
        Ok(Tensor { layout, data })
    }

    fn reserve(&mut self, len: usize) -> Result<()> {
        self.private_bytes += len;
        if self.private_bytes > self.private_budget {
            fail!(
                Overloaded,
                "indices, strings and inline tensors are copied, and one connection's requests may \
                 hold {} bytes of them; send less at once",
                limits::PRIVATE_BYTES
            );
        }
        Ok(())
    }
}

/// Moves the item at `place(index)` to `index`, for every index.
fn put_in_order<T>(items: &mut [T], place: impl Fn(usize) -> usize) {
    for index in 0..items.len() {
        // Those before `index` were swapped away, to where `place` points.
        let mut from = place(index);
        while from < index {
            from = place(from);
        }
        items.swap(index, from);
    }
}

fn check_output(port: &Port, asked: &Asked) -> Result<()> {
    if let Some(expected) = &asked.expected {
        // Files often declare an output's shape wrongly, so only the run can refuse that.
        if let Some(dtype) = port.dtype.filter(|&dtype| dtype != expected.dtype) {
            fail!(InvalidRequest, "the model gives {dtype}, but {expected} was asked for");
        }
        let size = shape::checked_size(expected.dtype, &expected.shape)?.unwrap_or(0);
        if let Some(place) = asked.place.as_ref().filter(|place| place.len() < size) {
            fail!(
                InvalidRequest,
                "{expected} takes {size} bytes, but its place has {}",
                place.len()
            );
        }
    }
    match (&asked.place, asked.expected.as_ref().map(|expected| expected.dtype).or(port.dtype)) {
        (Some(place), Some(dtype)) => check_alignment(place, dtype),
        _ => Ok(()),
    }
}

/// An engine would read what it has just written.
fn check_overlap(signature: &Signature, inputs: &[Tensor], outputs: &[Asked]) -> Result<()> {
    for (at, asked) in outputs.iter().enumerate() {
        let Some(place) = &asked.place else { continue };
        let earlier = outputs[..at].iter().filter_map(|earlier| earlier.place.as_ref());
        if inputs.iter().map(|input| &input.data).chain(earlier).any(|other| other.overlaps(place))
        {
            let name = &signature.outputs[asked.index].name;
            fail!(
                InvalidRequest,
                "output {name:?} overlaps another tensor of the request; give it memory of its own"
            );
        }
    }
    Ok(())
}
