//! An error is a bare status to the caller, and a line on stderr.

use std::ffi::c_uint;
use std::fmt::Display;
use std::io::{self, Write};

use stand_in_machine::Event;

use crate::{MACHINE, release};

pub type Status = c_uint;
pub type Result<T = ()> = std::result::Result<T, Error>;

const BAD_PARAMETER: Status = 1;
const UNKNOWN_ERROR: Status = 4;

#[derive(Clone, Debug)]
pub struct Error {
    status: Status,
    pub text: String,
}

impl Error {
    /// The real text starts with the place in MIGraphX's source that threw it.
    pub fn new(file: &str, function: &str, text: impl Display) -> Error {
        Error { status: UNKNOWN_ERROR, text: format!("src/{file}:100: {function}: {text}") }
    }

    pub fn null_pointer() -> Error {
        let error = Error::new("api/api.cpp", "operator()", "Bad parameter: Null pointer");
        Error { status: BAD_PARAMETER, ..error }
    }

    pub fn report(self, function: &str) -> Status {
        let _ = if release() < (7, 1, 0) {
            writeln!(io::stderr(), "MIGraphX Error: {}", self.text)
        } else {
            writeln!(io::stderr(), "migraphx_{function}: Error: {}", self.text)
        };
        self.status
    }
}

/// Logs the event, and fails if a test says so.
pub fn pass(event: Event) -> Result {
    let point = event.point.clone();
    MACHINE.pass(event).map_err(|_| Error::new("program.cpp", &point, "Injected failure"))
}
