//! Shows that each quirk and each check of the stand-in fires. The stand-in HIP must be built first.

mod client;
mod files;
mod layouts;
mod models;
mod process;
mod runs;
