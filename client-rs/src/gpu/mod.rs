//! Memory on a GPU that the library manages itself: for outputs that have no place, and for copies
//! of tensors that the daemon cannot open.

mod delivery;
mod output_slot;
mod pool;
mod spares;
mod staging;
mod tensor;

pub(crate) use self::delivery::{Delivery, deliver};
pub(crate) use self::output_slot::{OutputSizes, OutputSlot};
pub(crate) use self::pool::Pool;
pub(crate) use self::spares::{Spares, capacity_for};
pub(crate) use self::staging::Staging;
pub use self::tensor::DeviceTensor;
