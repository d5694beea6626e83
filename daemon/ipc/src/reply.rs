//! An answer as an `InferReply`.

use pillion_protocol::{Body, Builder, body, shape, wire};
use pillion_runtime::request::{Answer, Asked, Home, Placed, StepTally, Ticket};
use pillion_tensor::signature::Port;
use smallvec::SmallVec;

pub fn lists_outputs(ticket: Ticket, answer: &Answer<'_>) -> bool {
    let is_known = |asked: &Asked| asked.place.is_some() && asked.expected.is_some();
    !(ticket.is_kept && answer.steps.is_empty() && answer.asked.iter().all(is_known))
}

pub fn encode_reply(builder: &mut Builder, answer: &Answer<'_>) -> Body {
    if answer.is_end {
        return body!(builder, Done, DoneArgs {});
    }
    let encode = |(port, Placed { tensor, home }): (&Port, &Placed)| {
        let extent = match home {
            Home::Lent(block) => Some(wire::Extent::new(
                block.region(),
                block.offset() as u64,
                tensor.data.len() as u64,
            )),
            Home::Given | Home::Inline => None,
        };
        let args = wire::TensorArgs {
            name: Some(builder.create_string(&port.name)),
            dtype: wire::DType::encode(tensor.layout.dtype),
            shape: Some(shape::encode(builder, &tensor.layout.shape)),
            extent: extent.as_ref(),
            data: matches!(home, Home::Inline)
                .then(|| builder.create_vector(&tensor.data.to_vec())),
        };
        wire::Tensor::create(builder, &args)
    };
    let outputs: SmallVec<[_; 8]> = answer.outputs().map(encode).collect();
    let encode = |step: &StepTally| wire::Step::encode(builder, &step.name, step.runs, &step.stats);
    let steps: SmallVec<[_; 8]> = answer.steps.iter().map(encode).collect();
    body!(
        builder,
        InferReply,
        InferReplyArgs {
            outputs: Some(builder.create_vector(&outputs)),
            stats: Some(wire::Stats::encode(builder, &answer.stats)),
            steps: (!steps.is_empty()).then(|| builder.create_vector(&steps)),
        }
    )
}
