//! Loads and unloads on a thread of their own, with a file for each kind of model.

mod engine;
mod loader;
mod pipeline;
mod python;
mod thread;
