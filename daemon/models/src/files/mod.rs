//! Reads a model's files, with the rights of whoever loads it.

mod private_folder;
pub mod read;
mod source;
mod stamps;

pub use self::private_folder::PrivateFolder;
pub use self::source::Source;
pub use self::stamps::{Contents, Stamps};
