//! Every limit that a client can meet. docs/limits.md lists them.

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const GIB: usize = 1 << 30;

pub const FRAME_BYTES: usize = 4 * MIB;
pub const INLINE_TENSOR_BYTES: usize = 64 * KIB;
pub const NAME_BYTES: usize = 1024;
/// A longer one is cut.
pub const CLIENT_NAME_BYTES: usize = 128;
pub const ERROR_MESSAGE_BYTES: usize = 4 * KIB;
/// Of one model. Entries that would pass it are left out.
pub const METADATA_BYTES: usize = 2 * MIB;
pub const RANK: usize = 32;
/// Inputs of one model, and outputs of one model.
pub const TENSORS: usize = 1024;
pub const TENSOR_BYTES: usize = 16 * GIB;
pub const STRINGS_PER_TENSOR: usize = 1 << 24;
pub const REGION_BYTES: usize = 64 * GIB;
/// Parts of a stream that may be on their way to its reader.
pub const WINDOW: usize = 1024;
pub const MODELS: usize = 1024;
pub const CONNECTIONS: usize = 4096;

// For each connection.
pub const REQUESTS_IN_FLIGHT: usize = 4096;
pub const PREPARED_CALLS: usize = 1024;
pub const SEQUENCES: usize = 16 * KIB;
pub const REGIONS: usize = 1024;
pub const MAPPED_BYTES: usize = 256 * GIB;
/// Inputs that the daemon holds a copy of: inline ones, indices and byte strings.
pub const PRIVATE_BYTES: usize = 512 * MIB;
/// Memory in which the daemon keeps outputs for the client.
pub const GRANTED_BYTES: usize = 32 * GIB;
pub const UNREAD_REPLY_BYTES: usize = 64 * MIB;
