//! Frigate's requests.

use bytes::Bytes;
use pillion_protocol::fuzzing::{Parser, texts};

use crate::message::Request;

pub const REQUEST: Parser = Parser {
    check: request,
    seeds: || {
        texts(&[
            r#"{"model_request": true, "model_name": "yolo.onnx"}"#,
            "{\"model_data\": true, \"model_name\": \"é.onnx\"}\0abc",
            "{\"shape\": [1, 3, 1, 2], \"dtype\": \"uint8\", \"model_type\": \"yolox\"}\0abcdef",
        ])
    },
};

/// A zero byte ends the header.
fn request(input: &[u8]) -> bool {
    let frames: Vec<_> = input.splitn(2, |&byte| byte == 0).map(Bytes::copy_from_slice).collect();
    let request = Request::parse(&frames);
    if let Ok(Request::Detect(picture)) = &request {
        assert_eq!(picture.layout.size().unwrap(), picture.data.len());
        assert_eq!(3 * picture.size.height * picture.size.width, picture.layout.elements());
    }
    request.is_ok()
}
