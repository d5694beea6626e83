//! Requests to infer, in both protocols and under both servers' rules.

use std::sync::Arc;

use bytes::Bytes;
use pillion_protocol::ModelInfo;
use pillion_protocol::fuzzing::{Parser, texts};
use pillion_repository::proto::{self, InferRequest};
use pillion_repository::{Card, Dialect, Listing};
use prost::Message;

use super::call::{Call, Content};
use super::fault::Result;
use super::{grpc, http, sample};

pub const JSON: Parser = Parser {
    check: json,
    seeds: || {
        texts(&[
            r#"{"id":"é","inputs":[{"name":"x","datatype":"FP32","shape":[1,3],"data":[[1,-2e3,NaN]]}]}"#,
            r#"{"inputs":[{"name":"x","datatype":"BYTES","shape":[1],"data":["a\"NaN"]}],"parameters":{"priority":2}}"#,
            r#"{"inputs":[{"name":"x","datatype":"INT8","shape":[2],"data":[-128,127]}],"outputs":[{"name":"y","parameters":{"classification":2}}]}"#,
            "{\"inputs\":[{\"name\":\"x\",\"datatype\":\"UINT8\",\"shape\":[3],\"parameters\":{\"binary_data_size\":3}}]}\0abc",
            r#"{"inputs":[{"name":"x","datatype":"BOOL","shape":[0],"parameters":{"shared_memory_region":"r","shared_memory_byte_size":8}}]}"#,
        ])
    },
};

pub const PROTOBUF: Parser = Parser {
    check: protobuf,
    seeds: || {
        let requests = [
            r#"inputs { name: "x" datatype: "FP32" shape: [1, 3] contents { floats: [1, 2, 3] } }"#,
            r#"inputs { name: "x" datatype: "INT16" shape: 2 contents { ints: [-5, 300] } }"#,
            r#"inputs { name: "x" datatype: "BYTES" shape: 1 contents { strings: "é" } }"#,
            r#"inputs { name: "x" datatype: "UINT8" shape: 3 } raw_inputs: "abc" outputs { name: "y" }
               parameters { key: "timeout" value { int64_param: 5 } }"#,
        ];
        requests.map(|it| proto::from_text::<InferRequest>(it).unwrap().encode_to_vec()).into()
    },
};

/// A zero byte ends the JSON.
fn json(input: &[u8]) -> bool {
    let end = input.iter().position(|&byte| byte == 0).unwrap_or(input.len());
    let binary = Bytes::copy_from_slice(input.get(end + 1..).unwrap_or_default());
    check(input, |card| Ok(http::infer::decode(card, &input[..end], binary.clone())?.0))
}

fn protobuf(input: &[u8]) -> bool {
    check(input, |card| {
        grpc::infer::call_of(card, grpc::infer::read(Bytes::copy_from_slice(input))?)
    })
}

fn check(input: &[u8], decode: impl Fn(&Card) -> Result<Call>) -> bool {
    let outcomes = [Dialect::Triton, Dialect::Amd].map(|dialect| {
        let config = r#"max_batch_size: 4 input { name: "x" data_type: TYPE_FP32 dims: [-1, 3] }"#;
        let config = proto::from_text(config).unwrap();
        let listing = Arc::new(Listing { dialect, config, ..Listing::default() });
        let card = Card::new(&ModelInfo::default(), Some(&listing));
        let mut call = decode(&card).inspect_err(|it| assert!(!it.message.is_empty())).ok()?;
        for sent in &call.inputs {
            // No shape may make it set more aside than the request has brought.
            assert!(!matches!(&sent.content, Content::Inline(it) if it.len() > 8 * input.len()));
        }
        let elements = |call: &Call| call.inputs.iter().map(|it| it.layout.elements()).collect();
        let before: Vec<_> = elements(&call);
        if sample::shape_inputs(&card, &mut call.inputs).is_ok() {
            assert_eq!(before, elements(&call));
        }
        Some(())
    });
    outcomes[0].is_some()
}
