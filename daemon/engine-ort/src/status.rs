//! ONNX Runtime's failures, as ours.

use pillion_protocol::{Error, error};

/// `call!(Function(arguments))` calls the C API and checks its status.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        ort::Error::result_from_status((ort::api().$function)($($argument),*))
            .map_err($crate::status::ort_error)
    };
}

pub(crate) use call;

pub fn ort_error(cause: ort::Error) -> Error {
    match cause.code() {
        ort::ErrorCode::InvalidArgument => error!(InvalidRequest, "ONNX Runtime: {cause}"),
        _ => error!(ModelError, "ONNX Runtime: {cause}"),
    }
}
