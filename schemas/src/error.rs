use std::fmt;

use crate::{Body, Builder, body, limits, wire};

pub type Result<T, E = Error> = std::result::Result<T, E>;

macro_rules! kinds {
    ($($(#[$doc:meta])* $variant:ident,)*) => {
        /// What went wrong, in the terms that a caller acts on.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum ErrorKind {
            $($(#[$doc])* $variant,)*
        }

        impl wire::ErrorKind {
            fn encode(kind: ErrorKind) -> Self {
                match kind {
                    $(ErrorKind::$variant => Self::$variant,)*
                }
            }

            fn decode(self) -> ErrorKind {
                match self {
                    $(Self::$variant => ErrorKind::$variant,)*
                    _ => ErrorKind::Unavailable,
                }
            }
        }
    };
}

kinds! {
    /// The request is wrong, and would fail again.
    InvalidRequest,
    /// No such model, file or named region.
    NotFound,
    /// A limit was reached. The request may succeed later.
    Overloaded,
    /// The timeout passed first.
    DeadlineExceeded,
    /// The caller cancelled the request.
    Cancelled,
    /// The daemon cannot be reached, is stopping, or has not loaded the model yet.
    Unavailable,
    /// The caller may not do this.
    PermissionDenied,
    /// The model failed to load or to run.
    ModelError,
}

/// A kind, and one line that says what was expected, what came, and what to do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

impl Error {
    /// Control characters in `message` are escaped, and a very long one is cut.
    pub fn new(kind: ErrorKind, message: impl AsRef<str>) -> Self {
        let mut message = printable(message.as_ref().trim_end());
        if message.len() > limits::ERROR_MESSAGE_BYTES {
            message.truncate(message.floor_char_boundary(limits::ERROR_MESSAGE_BYTES - 3));
            message.push_str("...");
        }
        Self { kind, message }
    }

    /// For `error!`, which so leaves little code where it is used.
    #[doc(hidden)]
    #[cold]
    #[inline(never)]
    pub fn formatted(kind: ErrorKind, message: fmt::Arguments<'_>) -> Self {
        Self::new(kind, fmt::format(message))
    }

    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub fn message(&self) -> &str {
        &self.message
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.kind, self.message)
    }
}

impl std::error::Error for Error {}

/// `error!(Kind, "format", args...)` makes an [`Error`].
#[macro_export]
macro_rules! error {
    ($kind:ident, $($format:tt)*) => {
        $crate::Error::formatted($crate::ErrorKind::$kind, format_args!($($format)*))
    };
}

/// `fail!(Kind, "format", args...)` returns an [`Error`].
#[macro_export]
macro_rules! fail {
    ($($arguments:tt)*) => {
        return Err($crate::error!($($arguments)*))
    };
}

impl wire::Failure<'_> {
    pub fn encode(builder: &mut Builder, error: &Error) -> Body {
        let kind = wire::ErrorKind::encode(error.kind);
        let message = Some(builder.create_string(&error.message));
        body!(builder, Failure, FailureArgs { kind, message })
    }

    pub fn decode(&self) -> Error {
        Error::new(self.kind().decode(), self.message().unwrap_or_default())
    }
}

/// Escapes control characters, so that text from elsewhere cannot forge a log line or drive a
/// terminal.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_is_one_short_printable_line() {
        assert_eq!(error!(NotFound, "a\nb\x1b[2J").message(), "a\\nb\\u{1b}[2J");
        let long = error!(NotFound, "{}", "é".repeat(limits::ERROR_MESSAGE_BYTES));
        assert!(long.message().len() <= limits::ERROR_MESSAGE_BYTES);
        assert!(long.message().ends_with("é..."));
    }
}
