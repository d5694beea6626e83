//! Checks the bindings in `sys/` against the real C headers. Each item of a crate's source becomes
//! static assertions for the C compiler, and an item that cannot be translated is an error, so
//! nothing goes unchecked.

mod assertions;
mod bindings;
mod headers;
mod library;
mod macros;

use std::path::Path;

use anyhow::Result;

pub use bindings::Bindings;
pub use headers::Headers;
pub use library::{HIP, LIBRARIES, Library, MIGRAPHX};

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).expect("this crate is two levels down")
}

/// Checks `source`, the text of a crate that binds `library`.
pub fn check(library: &Library, source: &str, headers: &Headers) -> Result<()> {
    let mut bindings = Bindings::parse(source)?;
    let excused = headers.excused(library)?;
    bindings.functions.retain(|function| {
        !(function.is_optional && excused(&(library.c_function)(&function.name)))
    });
    headers.compile(library, &assertions::generate(library, &bindings)?)
}
