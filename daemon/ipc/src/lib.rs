//! The Unix socket and its rings: accepts clients, checks what they send, and makes requests of it.
//!
//! It finds an `Endpoint` by name and submits to it. It knows no engine and no other protocol.

mod calls;
mod clients;
mod dispatch;
mod importer;
mod infer;
mod loads;
mod offer;
mod peer;
mod regions;
mod reply;
mod sequences;
mod server;
mod session;

pub use self::clients::Clients;
pub use self::dispatch::{Services, StatusSource};
pub use self::server::Server;
