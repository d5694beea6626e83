//! Shows that each of the provider's checks and hazards fires. Build the stand-in driver first.

mod client;
#[path = "../../../migraphx/tests/contract/process.rs"]
mod process;
mod runs;
mod values;
