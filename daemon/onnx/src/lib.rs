//! Reads, analyses and rewrites ONNX graphs. [`read`] decodes a file once, and all else works on
//! the [`Facts`] that it gives.
//!
//! It may touch a model's bytes, and read the weights beside it. It knows nothing of engines.

mod compose;
pub mod convolutions;
pub mod cut;
mod edits;
mod facts;
pub mod first_axis;
pub mod frames;
mod graph;
pub mod integers;
pub mod labels;
pub mod mask;
mod operators;
mod optional;
mod private_tensors;
pub mod proto;
pub mod rewrite;
pub mod rows;
pub mod scalars;
pub mod session_options;
mod values;
mod weights;
mod wire;

pub use self::edits::Edits;
pub use self::facts::{Facts, read};
pub use self::operators::{is_among, is_random};
pub use self::proto::{code_of, dtype_of};
pub use self::values::Values;
pub use self::weights::ExternalData;
