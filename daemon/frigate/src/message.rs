//! Frigate's three requests, checked once, and the replies that it expects.

use bytes::Bytes;
use bytesize::ByteSize;
use pillion_protocol::{DType, Error, Result, error, fail, shape};
use pillion_tensor::{Layout, about};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::decode::{Detection, MOST_DETECTIONS, ModelType, Size};

pub const HEADER_BYTES: usize = 4 << 10;
pub const PICTURE_BYTES: usize = 64 << 20;
const DETECTIONS_BYTES: usize = MOST_DETECTIONS * 6 * size_of::<f32>();

pub enum Request {
    /// Whether we have a model of some name.
    HasModel,
    Upload {
        file_name: String,
        content: Bytes,
    },
    Detect(Picture),
}

pub struct Picture {
    pub model_type: ModelType,
    pub layout: Layout,
    pub size: Size,
    pub data: Bytes,
}

pub enum Reply {
    SendModel,
    Loaded,
    /// To either step of a handshake.
    NotLoaded(Error),
    Detections(Vec<Detection>),
    Failed(Error),
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Header {
    model_request: bool,
    model_data: bool,
    model_name: String,
    shape: Option<Vec<usize>>,
    dtype: String,
    model_type: String,
}

impl Request {
    pub fn parse(frames: &[Bytes]) -> Result<Self> {
        let (header, payload) = match frames {
            [header] => (header, None),
            [header, payload] => (header, Some(payload.clone())),
            _ => fail!(InvalidRequest, "expected a REQ socket's message, of one or two frames"),
        };
        if header.len() > HEADER_BYTES {
            fail!(
                InvalidRequest,
                "a header has at most {HEADER_BYTES} bytes, got {}",
                header.len()
            );
        }
        let header: Header = serde_json::from_slice(header)
            .map_err(|cause| error!(InvalidRequest, "expected a header in JSON: {cause}"))?;
        match (header, payload) {
            (Header { model_request: true, .. }, None) => Ok(Self::HasModel),
            (Header { model_data: true, model_name, .. }, Some(content)) => {
                Ok(Self::Upload { file_name: model_name, content })
            }
            (Header { shape: Some(shape), dtype, model_type, .. }, Some(data)) => {
                Picture::new(&shape, &dtype, &model_type, data).map(Self::Detect)
            }
            _ => fail!(
                InvalidRequest,
                "expected `model_request` alone, or `model_data` or a `shape` with a second frame"
            ),
        }
    }
}

impl Picture {
    fn new(shape: &[usize], dtype: &str, model_type: &str, data: Bytes) -> Result<Self> {
        let model_type = ModelType::named(model_type)?;
        let Some(dtype) = [DType::UInt8, DType::Float32].into_iter().find(|it| it.name() == dtype)
        else {
            fail!(InvalidRequest, "expected a picture of uint8 or float32, got {dtype:?}");
        };
        // Frigate's `input_tensor`: nchw, nhwc, hwnc or hwcn.
        let ([1, 3, height @ (1..), width @ (1..)]
        | [1, height @ (1..), width @ (1..), 3]
        | [height @ (1..), width @ (1..), 1, 3]
        | [height @ (1..), width @ (1..), 3, 1]) = *shape
        else {
            fail!(
                InvalidRequest,
                "expected one picture of three channels, got the shape {shape:?}"
            );
        };
        shape::check_len(dtype, shape, data.len()).map_err(|error| about("the picture", error))?;
        if data.len() > PICTURE_BYTES {
            let [limit, len] = [PICTURE_BYTES, data.len()].map(|bytes| ByteSize(bytes as u64));
            fail!(InvalidRequest, "a picture has at most {limit}, got {len}");
        }
        let (layout, size) = (Layout::new(dtype, shape), Size { height, width });
        Ok(Self { model_type, layout, size, data })
    }
}

impl Reply {
    pub fn error(&self) -> Option<&Error> {
        if let Self::NotLoaded(error) | Self::Failed(error) = self { Some(error) } else { None }
    }

    pub fn encode(&self) -> Bytes {
        match self {
            Self::SendModel => text(json!({"model_available": false, "model_loaded": false})),
            Self::Loaded => text(json!({"model_saved": true, "model_loaded": true})),
            // With `model_available`, Frigate sends no file.
            Self::NotLoaded(error) => text(json!({
                "model_available": true,
                "model_saved": false,
                "model_loaded": false,
                "error": error.message(),
            })),
            Self::Failed(error) => text(json!({"error": error.message()})),
            Self::Detections(detections) => {
                let row = |&Detection { class, score, area }: &Detection| {
                    [class, score, area.top, area.left, area.bottom, area.right]
                };
                let numbers = detections.iter().flat_map(row);
                let mut bytes: Vec<_> = numbers.flat_map(f32::to_le_bytes).collect();
                bytes.resize(DETECTIONS_BYTES, 0);
                bytes.into()
            }
        }
    }
}

/// Frigate tells detections from other replies by their length alone.
fn text(json: Value) -> Bytes {
    let text = json.to_string();
    if text.len() == DETECTIONS_BYTES { text + " " } else { text }.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_error_has_the_length_of_detections() {
        for len in 0..2 * DETECTIONS_BYTES {
            let reply = Reply::Failed(error!(InvalidRequest, "{}", "x".repeat(len))).encode();
            assert_ne!(reply.len(), DETECTIONS_BYTES);
            serde_json::from_slice::<Value>(&reply).unwrap();
        }
    }

    #[test]
    fn each_of_frigates_layouts_gives_the_height_and_the_width() {
        for shape in [[1, 3, 4, 5], [1, 4, 5, 3], [4, 5, 1, 3], [4, 5, 3, 1]] {
            let picture = Picture::new(&shape, "uint8", "yolox", vec![0; 60].into()).unwrap();
            assert_eq!((picture.size.height, picture.size.width), (4, 5));
        }
    }
}
