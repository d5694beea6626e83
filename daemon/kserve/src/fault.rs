//! An error as both protocols give it.

use hyper::StatusCode;
use pillion_protocol::{Error, ErrorKind};
use tonic::Code;

pub type Result<T> = std::result::Result<T, Fault>;

#[derive(Clone, Debug)]
pub struct Fault {
    pub code: Code,
    pub message: String,
}

/// Such as `fault!(InvalidArgument, "expected {this}")`.
macro_rules! fault {
    ($code:ident, $($text:tt)*) => {
        $crate::fault::Fault::new(tonic::Code::$code, &format!($($text)*))
    };
}
pub(super) use fault;

impl Fault {
    /// It is cut, since it may quote a request and goes into a gRPC header.
    pub fn new(code: Code, message: &str) -> Self {
        Self { code, message: message[..message.floor_char_boundary(2048)].to_owned() }
    }

    pub fn about(self, subject: std::fmt::Arguments<'_>) -> Self {
        Self::new(self.code, &format!("{subject}: {}", self.message))
    }

    pub fn http_status(&self) -> StatusCode {
        match self.code {
            Code::NotFound => StatusCode::NOT_FOUND,
            Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            Code::Unimplemented => StatusCode::NOT_IMPLEMENTED,
            Code::Internal => StatusCode::INTERNAL_SERVER_ERROR,
            Code::Unauthenticated => StatusCode::UNAUTHORIZED,
            Code::PermissionDenied => StatusCode::FORBIDDEN,
            Code::ResourceExhausted => StatusCode::PAYLOAD_TOO_LARGE,
            _ => StatusCode::BAD_REQUEST,
        }
    }
}

/// As Triton has them: a full queue and a passed timeout are both `Unavailable`.
impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        let code = match error.kind() {
            ErrorKind::InvalidRequest => Code::InvalidArgument,
            ErrorKind::NotFound => Code::NotFound,
            ErrorKind::Cancelled => Code::Cancelled,
            ErrorKind::PermissionDenied => Code::PermissionDenied,
            ErrorKind::ModelError => Code::Internal,
            _ => Code::Unavailable,
        };
        Self::new(code, error.message())
    }
}

impl From<Fault> for tonic::Status {
    fn from(Fault { code, message }: Fault) -> Self {
        Self::new(code, message)
    }
}
