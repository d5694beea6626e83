//! Stands in for `libonnxruntime.so`. It gives a program the table of its own ONNX Runtime, with
//! the entries replaced that make and run sessions.
//!
//! Its exports have no symbol version, so they satisfy a program that was linked against any release.
//! A program's `OrtSession` is a real session of its model's skeleton. So ONNX Runtime itself infers
//! shapes and makes every opaque object, and an entry that is not replaced gets a valid session.
//!
//! Every `extern` function here has the contract of the entry that it replaces, and "the entry's
//! contract" in a SAFETY comment means that. Until a program asks for the table, nothing runs but
//! [`summary`]'s look at the environment when the process exits.
#![cfg(target_arch = "x86_64")]

#[macro_use]
mod real;

mod binding;
mod loader;
mod options;
mod registry;
mod rules;
mod run;
mod session;
mod status;
mod summary;
mod value;
