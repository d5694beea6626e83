//! Runs models with ONNX Runtime, on the CPU or on an NVIDIA GPU, with tensors bound where they lie.
//!
//! It may touch that library, NVIDIA's, and the memory and the stream of a job. It knows nothing of
//! requests or clients.

mod allocator;
mod context;
mod cuda;
mod denormals;
mod library;
mod race;
mod run_options;
mod session;
mod shapes;
mod status;
mod value;

use std::sync::Arc;

use pillion_engine::{Backend, Context, Model, OnnxModel, Options, ThreadCounts};
use pillion_memory::device::Gpu;
use pillion_protocol::Result;
use pillion_tensor::signature::Signature;

use self::context::OrtContext;
pub use self::cuda::HOW_TO_GET_CUDA;
pub use self::library::{check_library, set_threads, threads, version};
use self::session::Session;

pub enum OnnxRuntime {
    Cpu,
    Cuda,
}

impl Backend for OnnxRuntime {
    fn probe(&self) -> Result<()> {
        library::environment()?;
        match self {
            Self::Cpu => Ok(()),
            Self::Cuda => cuda::check_provider(),
        }
    }

    fn load(
        &self,
        model: &OnnxModel,
        gpu: Option<Gpu>,
        options: Options,
    ) -> Result<Arc<dyn Model>> {
        Ok(Arc::new(Session::open(model, gpu, options)?))
    }
}

impl Model for Session {
    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn thread_counts(&self) -> Option<&dyn ThreadCounts> {
        (self.stream.is_none() && self.may_be_copied).then_some(self)
    }

    fn has_movable_contexts(&self) -> bool {
        self.stream.is_none()
    }

    fn obstacle_to_capture(&self) -> Option<String> {
        self.obstacle_to_capture.clone()
    }

    /// Beside its arena it has buffers that it frees when they are outgrown, such as Gemm's ones.
    fn moves_scratch_memory(&self) -> bool {
        true
    }

    fn context(self: Arc<Self>) -> Result<Box<dyn Context>> {
        Ok(Box::new(OrtContext::new(self)?))
    }
}
