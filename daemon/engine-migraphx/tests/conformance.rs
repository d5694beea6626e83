use pillion_conformance::{Api, on_cpu, on_gpu, suite};
use pillion_engine_migraphx::Migraphx;

suite!(migraphx_ref, on_cpu(Some(&Migraphx::Ref), false));
suite!(gpu_migraphx, on_gpu(&Migraphx::Gpu, Api::Hip, "7.1.1"));
suite!(migraphx_6_4, on_gpu(&Migraphx::Gpu, Api::Hip, "6.4.3"));
suite!(migraphx_7_2, on_gpu(&Migraphx::Gpu, Api::Hip, "7.2.4"));
