//! Requests to infer, in both protocols and under both servers' rules.

use std::sync::Arc;

use bytes::Bytes;
use pillion_protocol::ModelInfo;
use pillion_protocol::fuzzing::{Parser, texts};
use pillion_repository::{Dialect, Listing, Metadata, proto};
use prost::Message;

use crate::call::{Call, Content};
use crate::fault::Result;
use crate::proto::parameter::Value;
use crate::proto::{Contents, InferRequest, InferTensor, Parameter, infer_request};
use crate::{amd, grpc, http};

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

pub const PROTOBUF: Parser = Parser { check: protobuf, seeds: protobuf_seeds };

fn protobuf_seeds() -> Vec<Vec<u8>> {
    let request = |datatype: &str, shape, contents| {
        let (name, datatype) = ("x".into(), datatype.into());
        let input = InferTensor { name, datatype, shape, contents, ..Default::default() };
        InferRequest { inputs: vec![input], ..Default::default() }
    };
    let (none, mut raw) = (Contents::default, request("UINT8", vec![3], None));
    raw.raw_inputs.push("abc".into());
    raw.outputs.push(infer_request::Output { name: "y".into(), ..Default::default() });
    raw.parameters.insert("timeout".into(), Parameter { value: Some(Value::Int64Param(5)) });
    let requests = [
        request("FP32", vec![1, 3], Some(Contents { floats: vec![1.0, 2.0, 3.0], ..none() })),
        request("INT16", vec![2], Some(Contents { ints: vec![-5, 300], ..none() })),
        request("BYTES", vec![1], Some(Contents { strings: vec!["é".into()], ..none() })),
        raw,
    ];
    requests.iter().map(Message::encode_to_vec).collect()
}

/// A zero byte ends the JSON.
fn json(input: &[u8]) -> bool {
    let end = input.iter().position(|&byte| byte == 0).unwrap_or(input.len());
    let binary = Bytes::copy_from_slice(input.get(end + 1..).unwrap_or_default());
    check(input, |model| Ok(http::infer::decode(model, &input[..end], binary.clone())?.0))
}

fn protobuf(input: &[u8]) -> bool {
    check(input, |model| {
        grpc::infer::call_of(model, grpc::infer::read(Bytes::copy_from_slice(input))?)
    })
}

fn check(input: &[u8], decode: impl Fn(&Metadata) -> Result<Call>) -> bool {
    let outcomes = [Dialect::Triton, Dialect::Amd].map(|dialect| {
        let config = r#"max_batch_size: 4 input { name: "x" data_type: TYPE_FP32 dims: [-1, 3] }"#;
        let config = proto::from_text(config).unwrap();
        let listing = Arc::new(Listing { dialect, config, ..Listing::default() });
        let model = Metadata::new(&ModelInfo::default(), Some(&listing));
        let mut call = decode(&model).inspect_err(|it| assert!(!it.message.is_empty())).ok()?;
        std::mem::take(&mut call.parameters).for_the_model().ok()?;
        for sent in &call.inputs {
            // No shape may make it set more blocking than the request has brought.
            assert!(!matches!(&sent.content, Content::Inline(it) if it.len() > 8 * input.len()));
        }
        let elements = |call: &Call| call.inputs.iter().map(|it| it.layout.elements()).collect();
        let before: Vec<_> = elements(&call);
        if amd::shape_inputs(&model, &mut call.inputs).is_ok() {
            assert_eq!(before, elements(&call));
        }
        Some(())
    });
    outcomes[0].is_some()
}
