use pillion_conformance::{Api, on_cpu, on_gpu, suite};
use pillion_engine_ort::OnnxRuntime;

suite!(@cases builtin, on_cpu(None, true),);
suite!(onnxruntime, on_cpu(Some(&OnnxRuntime::Cpu), true));
suite!(gpu_cuda, on_gpu(&OnnxRuntime::Cuda, Api::Cuda, "7.1.1"));
