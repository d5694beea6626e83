//! Loads and unloads on a thread of their own, with a file for each kind of model.

mod backlog;
mod engine;
mod heap;
mod job;
mod loader;
mod pipeline;
mod python;
mod sessions;
mod steps;
mod thread;
