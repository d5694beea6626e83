//! An error as both protocols give it.

use hyper::StatusCode;
use pillion_protocol::{Error, ErrorKind};
use tonic::Code;

pub type Result<T, E = Fault> = std::result::Result<T, E>;

#[derive(Clone, Debug)]
pub struct Fault {
    pub code: Code,
    pub message: String,
}

/// Such as `fault!(NotFound, "there is no {name}")`.
macro_rules! fault {
    ($code:ident, $($text:tt)*) => {
        $crate::fault::Fault::new(tonic::Code::$code, &format!($($text)*))
    };
}

/// The fault of a bad request.
macro_rules! invalid {
    ($($text:tt)*) => { $crate::fault::fault!(InvalidArgument, $($text)*) };
}

/// Returns a fault, by default that of a bad request.
macro_rules! refuse {
    ($code:ident, $($text:tt)*) => { return Err($crate::fault::fault!($code, $($text)*)) };
    ($($text:tt)*) => { return Err($crate::fault::invalid!($($text)*)) };
}
pub(crate) use {fault, invalid, refuse};

/// Runs `work` on a helper thread, where it holds up no other connection.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    Ok(tokio::task::spawn_blocking(work).await?)
}

impl Fault {
    /// It is cut, since it may quote a request and goes into a gRPC header.
    pub fn new(code: Code, message: &str) -> Self {
        Self { code, message: message[..message.floor_char_boundary(2048)].to_owned() }
    }

    pub fn stopping() -> Self {
        fault!(Unavailable, "the daemon is stopping")
    }

    /// `role` is "input" or "output".
    pub fn about(self, role: &str, name: &str) -> Self {
        Self::new(self.code, &format!("{role} {name:?}: {}", self.message))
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

impl From<tokio::task::JoinError> for Fault {
    fn from(_: tokio::task::JoinError) -> Self {
        fault!(Internal, "a bug in pillion; please report it")
    }
}

impl From<Fault> for tonic::Status {
    fn from(Fault { code, message }: Fault) -> Self {
        Self::new(code, message)
    }
}
