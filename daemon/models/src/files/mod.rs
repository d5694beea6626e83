//! Reads a model's files, with the rights of whoever loads it.

mod hashes;
mod private_folder;
pub mod read;
mod source;

pub use self::hashes::FileHashes;
pub use self::private_folder::PrivateFolder;
pub use self::source::Source;
