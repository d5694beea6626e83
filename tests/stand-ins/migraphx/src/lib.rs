//! Loaded in place of `libmigraphx_c.so.3`, it behaves like the ROCm release that the machine names.
//!
//! Values come from the real ONNX Runtime at `STAND_IN_ONNXRUNTIME`, run as a kernel of the stand-in
//! HIP. Where the real library would go on with undefined results, this one reports a violation.
//!
//! | point | detail | |
//! | --- | --- | --- |
//! | `parse` | `x=[1, 3] y=[1, 3]` | |
//! | `compile_variables` | `MIGRAPHX_ENABLE_NHWC=1 MIGRAPHX_GPU_COMPILE_PARALLEL=2` | before each `compile`: whichever are set of those two, `MIGRAPHX_GPU_OPTIONS` and `MIGRAPHX_MLIR_USE_SPECIFIC_OPS` |
//! | `compile` | `gpu x=[1, 3] precision=fp32 exhaustive=false offload_copy=false fast_math=true` | |
//! | `miscompile` | that of `compile`, then `rows=one` or `rows=several` | after each `compile` |
//! | `save`, `load` | the path | |
//! | `bind` | the parameter's name | pointers: its address |
//! | `run` | `x=[1, 3]` | pointers: the inputs, then the output parameters by index |
//! | `garbage` | why the values cannot be computed | the outputs are filled with 0xff |
//! | `host_fallback` | | bytes: what did not fit on the device |
//! | `get_context`, `context_finish`, `program_destroy` | | |
//!
//! A rule that fails `miscompile` lets the compile succeed, but the program, saved or not, adds 1 to
//! each float output that it computes. `STAND_IN_MISCOMPILED_BY` names another number to add.
//!
//! Before ROCm 7.2, kernels are compiled for the architecture of device 0, whichever is current. So
//! a compile for a GPU of another architecture fails.
//!
//! From ROCm 10.9 on it is made up, as a release that pillion has never seen: its types have other
//! numbers, and its files another format.

mod api;
mod context;
mod element;
mod error;
mod handle;
mod hip;
mod kernel;
mod layout;
mod mxr;
mod onnx;
mod program;
mod run;
mod runtime;
mod shape;
mod signature;

use std::sync::LazyLock;

use stand_in_machine::Machine;

const UNKNOWN_RELEASE: (u32, u32, u32) = (10, 9, 0);

static MACHINE: LazyLock<Machine> = LazyLock::new(Machine::current);

fn release() -> (u32, u32, u32) {
    MACHINE.spec().release()
}
