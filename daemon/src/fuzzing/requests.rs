//! A request's tensors, against a model's signature. Both are made up.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use pillion_memory::Span;
use pillion_protocol::fuzzing::{Choices, Parser, accepted};
use pillion_protocol::shape::{self, Shape};
use pillion_protocol::{DType, Result, fail, strings, wire};
use pillion_runtime::completions::Completions;
use pillion_runtime::observe::Receipt;
use pillion_runtime::quota::Account;
use pillion_runtime::request::{
    Answer, Data, Home, Request, RequestBuilder, RequestPool, ResponseSink, Room, Ticket,
};
use pillion_scheduler::{Owner, Urgency};
use pillion_tensor::signature::{Axis, IndexedAxis, Port, Signature};
use pillion_tensor::{Layout, Tensor, values};

pub const DRAFT: Parser = Parser { check: request, seeds };

const NAMES: [&str; 4] = ["a", "b", "c", "no\nsuch"];
const REGION_BYTES: usize = 1024;

/// Counts the answers that it is owed.
#[derive(Default)]
struct CountingSink(AtomicUsize);

impl ResponseSink for CountingSink {
    fn admit(&self, _: Ticket) -> Result<()> {
        self.0.fetch_add(1, Ordering::Relaxed);
        Ok(())
    }

    fn account(&self) -> Arc<Account> {
        unreachable!("no model gets the request")
    }

    fn make_room(&self, _: Ticket, _: Room<'_>) -> Result<(Span, Home)> {
        fail!(Overloaded, "there is nothing to lend")
    }

    fn answer(&self, _: Ticket, _: Result<Answer<'_>>, _: &Receipt, _: &mut Completions) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

fn request(input: &[u8]) -> bool {
    let choices = &mut Choices(input);
    let (signature, budget) = (Arc::new(signature(choices)), choices.pick(&[1 << 20, 64, 0]));
    let (region, sink) = (Span::private(REGION_BYTES).unwrap(), Arc::new(CountingSink::default()));
    let owner = Owner { path: [0, 1, 2, 3], user_weight: 1.0, weight: 1.0, is_suspect: false };
    let urgency =
        Urgency { owner, priority: 0, arrived: Instant::now(), deadline: None, stream: None };
    let pool = RequestPool::for_repeats();
    let mut request =
        accepted(builder(choices, &signature, budget, &region).and_then(|builder| {
            builder.finish(&sink, Ticket::default(), urgency, 64, Some(&pool))
        }));
    let is_accepted = request.is_some();
    assert_eq!(sink.0.load(Ordering::Relaxed), usize::from(is_accepted));
    // Then once more, on other values.
    for next_value in [Some(choices.byte()), None] {
        let Some(checked) = request.take() else { break };
        assert!(checked.ticket.private_bytes <= budget);
        check_inputs(&checked, &signature, &region);
        check_outputs(&checked, &signature);
        Completions::scope(|done| checked.finish(done));
        if let Some((value, spare)) = next_value.zip(pool.take()) {
            region.fill(&[value, 0, 0, 0, 0, 0, 0, 0]).unwrap();
            request = accepted(spare.renew(1, urgency, &pool));
        }
    }
    assert_eq!(sink.0.load(Ordering::Relaxed), 0);
    is_accepted
}

fn check_inputs(request: &Request, signature: &Signature, region: &Span) {
    assert_eq!(request.inputs.len(), signature.inputs.len());
    let (mut copied, mut is_too_large) = (0, false);
    for (port, Tensor { layout, data }) in signature.inputs.iter().zip(&request.inputs) {
        assert!(port.accepts(layout) && is_aligned(data, layout.dtype));
        shape::check_len(layout.dtype, &layout.shape, data.len()).unwrap();
        let (bytes, is_shared) = (data.to_vec(), data.overlaps(region));
        copied += if is_shared { 0 } else { data.len() };
        if layout.dtype == DType::Bytes {
            strings::split(&bytes, layout.elements()).unwrap();
        }
        assert!(!is_shared || !(port.private || layout.dtype == DType::Bytes));

        let numbers = values::decode(layout.dtype, &bytes);
        for indexed in &port.indexes {
            let length = match *indexed {
                IndexedAxis::Fixed(length) => length,
                IndexedAxis::OfInput { input, axis } => request.inputs[input].layout.shape[axis],
            } as f64;
            assert!(numbers.iter().all(|index| (-length..length).contains(index)));
        }
        let exceeds = |limit: u64| numbers.iter().any(|number| number.abs() > limit as f64);
        is_too_large |= port.exact_up_to.is_some_and(exceeds);
    }
    assert_eq!(request.ticket.private_bytes, copied);
    assert_eq!(request.too_large().is_some(), is_too_large);
}

fn check_outputs(request: &Request, signature: &Signature) {
    for (at, asked) in request.outputs.iter().enumerate() {
        let (port, earlier) = (&signature.outputs[asked.index], &request.outputs[..at]);
        assert!(earlier.iter().all(|other| other.index != asked.index));
        let Some(place) = &asked.place else { continue };
        let places = earlier.iter().filter_map(|other| other.place.as_ref());
        let mut others = request.inputs.iter().map(|input| &input.data).chain(places);
        assert!(!others.any(|other| other.overlaps(place)));
        assert!(port.dtype.is_none_or(|dtype| is_aligned(place, dtype)));
        if let Some(expected) = asked.expected.as_ref().filter(|it| it.dtype != DType::Bytes) {
            let tensor = request.offer(at, expected, None).unwrap();
            assert_eq!(Ok(tensor.data.len()), expected.size());
            assert_eq!(tensor.data.as_ptr(), place.as_ptr());
        }
    }
}

fn is_aligned(span: &Span, dtype: DType) -> bool {
    span.as_ptr().addr().is_multiple_of(dtype.size().unwrap_or(1))
}

/// It keeps the rules that the check of ONNX files asserts.
fn signature(choices: &mut Choices<'_>) -> Signature {
    let ports = |choices: &mut Choices<'_>| -> Vec<_> {
        NAMES[..choices.below(4)].iter().map(|name| port(choices, name)).collect()
    };
    let (mut inputs, outputs) = (ports(choices), ports(choices));
    let axes_of = |(input, port): (usize, &Port)| {
        let rank = port.shape.as_ref().map_or(0, Vec::len);
        (0..rank).map(move |axis| IndexedAxis::OfInput { input, axis })
    };
    let mut axes: Vec<_> = inputs.iter().enumerate().flat_map(axes_of).collect();
    axes.extend([0, 5, 1 << 40].map(IndexedAxis::Fixed));
    for port in inputs.iter_mut().filter(|port| port.dtype.is_some_and(values::is_index)) {
        port.indexes = choices.list(2, |choices| choices.pick(&axes));
        port.exact_up_to = choices.pick(&[None, Some(4), Some(1 << 24)]);
    }
    Signature { inputs, outputs }
}

fn port(choices: &mut Choices<'_>, name: &str) -> Port {
    let axis = |choices: &mut Choices<'_>| match choices.below(5) {
        0 => Axis::Free(None),
        length => Axis::Fixed(length - 1),
    };
    let (dtype, shape) = (dtype(choices), choices.flag().then(|| choices.list(3, axis)));
    Port { dtype, shape, private: choices.flag(), ..Port::named(name) }
}

fn dtype(choices: &mut Choices<'_>) -> Option<DType> {
    wire::DType(choices.byte() % 15).decode()
}

/// Each choice is mostly the one that the signature asks for.
fn builder<'a>(
    choices: &mut Choices<'_>,
    signature: &'a Arc<Signature>,
    budget: usize,
    region: &Span,
) -> Result<RequestBuilder<'a>> {
    let mut builder = RequestBuilder::new(signature, budget, None);
    let ports = signature.inputs.iter().cycle().skip(choices.below(3));
    for port in ports.take(mostly(choices, signature.inputs.len(), |choices| choices.below(5))) {
        let layout = layout(choices, port);
        let bytes = content(choices, &layout);
        let name = mostly(choices, &*port.name, |choices| choices.pick(&NAMES));
        let data = match place(choices, region, bytes.len()) {
            Some(span) => span.write(0, &bytes).map(|()| Data::Shared(span)).unwrap(),
            None => Data::Inline(&bytes),
        };
        builder.input(name, layout, data)?;
    }
    for port in signature.outputs.iter().cycle().take(choices.below(4)) {
        let expected = choices.flag().then(|| layout(choices, port));
        let size = expected.as_ref().and_then(|layout| layout.size().ok()).unwrap_or(16);
        let size = mostly(choices, size, |choices| choices.byte().into());
        let name = mostly(choices, &*port.name, |choices| choices.pick(&NAMES));
        builder.output(name, place(choices, region, size), expected)?;
    }
    Ok(builder)
}

fn layout(choices: &mut Choices<'_>, port: &Port) -> Layout {
    let length = |choices: &mut Choices<'_>| choices.number() as usize;
    let fitting: Shape = match &port.shape {
        Some(axes) => axes
            .iter()
            .map(|axis| if let Axis::Fixed(fixed) = axis { *fixed } else { length(choices) })
            .collect(),
        None => choices.list(2, length).into(),
    };
    let shape = mostly(choices, fitting, |choices| choices.list(40, length).into());
    let dtype = mostly(choices, port.dtype, dtype).or_else(|| dtype(choices));
    Layout { dtype: dtype.unwrap_or(DType::Int64), shape }
}

fn content(choices: &mut Choices<'_>, layout: &Layout) -> Vec<u8> {
    let count = layout.shape.iter().fold(1, |count: usize, &length| count.saturating_mul(length));
    let mut bytes = Vec::new();
    for _ in 0..count.min(64) {
        match layout.dtype.size() {
            Some(size) => bytes.extend(&choices.number().to_le_bytes()[..size]),
            None => strings::push(&mut bytes, &choices.list(3, Choices::byte)).unwrap(),
        }
    }
    mostly(choices, bytes, |choices| choices.list(16, Choices::byte))
}

/// `None` where it would not fit in the region.
fn place(choices: &mut Choices<'_>, region: &Span, len: usize) -> Option<Span> {
    let aligned = 8 * choices.below(160);
    region.slice(mostly(choices, aligned, |choices| choices.byte().into()), len).ok()
}

fn mostly<'a, T>(
    choices: &mut Choices<'a>,
    usual: T,
    unusual: impl FnOnce(&mut Choices<'a>) -> T,
) -> T {
    if choices.below(16) == 15 { unusual(choices) } else { usual }
}

fn seeds() -> Vec<Vec<u8>> {
    let random = |seed| {
        let mut bytes = vec![0; 128];
        fastrand::Rng::with_seed(seed).fill(&mut bytes);
        bytes
    };
    let has_inputs = |choices: &Vec<u8>| !signature(&mut Choices(choices)).inputs.is_empty();
    (0..1000).map(random).filter(has_inputs).filter(|choices| request(choices)).take(32).collect()
}
