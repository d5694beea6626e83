//! What MIOpen, rocBLAS and hipBLASLt import. The real MIGraphX cannot be loaded without these.

use stand_in_gpu::{Error, Status};
use stand_in_machine::Event;

use crate::call;

macro_rules! unsupported {
    ($($name:ident),* $(,)?) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $name() -> Status {
            call(|gpu| {
                gpu.machine().log(Event::new("unsupported").detail(stringify!($name)));
                Err(Error::NotSupported)
            })
        }
    )*};
}

unsupported!(
    hipDeviceGetDefaultMemPool,
    hipFreeAsync,
    hipMallocAsync,
    hipMemPoolTrimTo,
    hipMemPtrGetInfo,
    hipMemcpy2D,
    hipMemcpyWithStream,
    hipMemset,
    hipModuleLaunchCooperativeKernel,
    hipModuleOccupancyMaxActiveBlocksPerMultiprocessor,
);
