//! Builds one message.

use std::os::fd::BorrowedFd;

use flatbuffers::{FlatBufferBuilder, UnionWIPOffset, WIPOffset};

use crate::wire;

pub type Builder = FlatBufferBuilder<'static>;

/// A message's body, already written into the builder.
pub struct Body(pub wire::Body, pub WIPOffset<UnionWIPOffset>);

/// `body!(builder, Table, TableArgs { fields })` writes a [`Body`].
#[macro_export]
macro_rules! body {
    ($builder:expr, $table:ident, $args:ident { $($fields:tt)* }) => {{
        let args = $crate::wire::$args { $($fields)* };
        let table = $crate::wire::$table::create($builder, &args);
        $crate::Body($crate::wire::Body::$table, table.as_union_value())
    }};
}

/// Everything in a message except its body.
#[derive(Default)]
pub struct Envelope<'a> {
    pub id: u64,
    pub more: bool,
    pub returned: &'a [wire::Extent],
    pub descriptor: Option<BorrowedFd<'a>>,
}

impl Envelope<'_> {
    pub fn new(id: u64) -> Self {
        Self { id, ..Self::default() }
    }
}

pub(crate) fn finish(builder: &mut Builder, envelope: &Envelope<'_>, Body(body_type, body): Body) {
    let &Envelope { id, more, returned, .. } = envelope;
    let returned = (!returned.is_empty()).then(|| builder.create_vector(returned));
    let args = wire::MessageArgs { id, body_type, body: Some(body), more, returned };
    let message = wire::Message::create(builder, &args);
    wire::finish_size_prefixed_message_buffer(builder, message);
}
