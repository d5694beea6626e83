//! A program's life: empty or parsed, perhaps quantized, then compiled or loaded.

use std::env;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};
use stand_in_machine::Event;

use crate::context::Context;
use crate::element::Precision;
use crate::error::{Error, Result, pass};
use crate::hip::Device;
use crate::layout::Layout;
use crate::runtime::Model;
use crate::shape::Shape;
use crate::signature::{Signature, describe};
use crate::{MACHINE, release};

const LOGGED_VARIABLES: [&str; 4] = [
    "MIGRAPHX_ENABLE_NHWC",
    "MIGRAPHX_GPU_COMPILE_PARALLEL",
    "MIGRAPHX_GPU_OPTIONS",
    "MIGRAPHX_MLIR_USE_SPECIFIC_OPS",
];

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Target {
    Ref,
    Gpu,
}

#[derive(Clone, Copy)]
pub struct CompileOptions {
    pub offload_copy: bool,
    pub fast_math: bool,
    pub exhaustive_tune: bool,
}

/// All that a saved program holds besides its model.
#[derive(Clone, Serialize, Deserialize)]
pub struct Plan {
    pub signature: Signature,
    pub precision: Precision,
    pub layout: Layout,
    pub target: Option<Target>,
    pub offload_copy: bool,
    /// What the kernels were compiled for, if there are any.
    pub arch: Option<String>,
    /// What a miscompiled program adds to each float that it computes.
    pub error: Option<f32>,
}

#[derive(Clone)]
pub struct Program {
    pub plan: Arc<Plan>,
    pub model: Arc<Model>,
    pub context: Option<Arc<Context>>,
}

/// A program behind a handle.
pub struct Guarded {
    program: Mutex<Program>,
    caller: Mutex<()>,
}

impl Guarded {
    pub fn new(program: Program) -> Guarded {
        Guarded { program: Mutex::new(program), caller: Mutex::new(()) }
    }

    pub fn read(&self) -> Program {
        self.program.lock().clone()
    }

    pub fn enter(&self) -> MutexGuard<'_, ()> {
        self.caller.try_lock().unwrap_or_else(|| MACHINE.violation("a program has two callers"))
    }

    pub fn change(&self, change: impl FnOnce(Plan, Arc<Model>) -> Result<Program>) -> Result {
        let _caller = self.enter();
        let Program { plan, model, .. } = self.read();
        if plan.target.is_some() {
            MACHINE.violation("a compiled program is compiled or quantized");
        }
        let changed = change(Plan::clone(&plan), model)?;
        *self.program.lock() = changed;
        Ok(())
    }
}

impl Target {
    pub fn name(self) -> &'static str {
        match self {
            Target::Ref => "ref",
            Target::Gpu => "gpu",
        }
    }
}

impl Program {
    pub fn parsed(signature: Signature, model: Arc<Model>) -> Result<Program> {
        let (layout, precision) = (Layout::parsed(&signature), Precision::Fp32);
        let (target, arch, error) = (None, None, None);
        let plan = Plan { signature, precision, layout, target, offload_copy: false, arch, error };
        Program::new(plan, model)
    }

    /// A program for the `gpu` target takes up its place on the current device.
    pub fn new(plan: Plan, model: Arc<Model>) -> Result<Program> {
        let mut context = None;
        if plan.target == Some(Target::Gpu) {
            let here = Device::current()?.arch();
            if let Some(arch) = plan.arch.as_ref().filter(|arch| *arch != here) {
                MACHINE.violation(format!("a program for {arch} is loaded on {here}"));
            }
            let weight_bytes = model.bytes.len();
            context = Some(Arc::new(Context::new(&plan.signature, &plan.layout, weight_bytes)?));
        }
        Ok(Program { plan: Arc::new(plan), model, context })
    }

    pub fn event(&self, point: &str) -> Event {
        let device = self.context.as_ref().map(|context| context.device.index);
        Event { device, ..Event::new(point).detail(describe(&self.plan.signature.inputs)) }
    }
}

impl Plan {
    pub fn compile(mut self, target: Target, options: CompileOptions) -> Result<Plan> {
        let CompileOptions { offload_copy, fast_math, exhaustive_tune } = options;
        let device = (target == Target::Gpu).then(Device::current).transpose()?;
        let detail = format!(
            "{} {} precision={} exhaustive={exhaustive_tune} offload_copy={offload_copy} \
             fast_math={fast_math}",
            target.name(),
            describe(&self.signature.inputs),
            format!("{:?}", self.precision).to_lowercase(),
        );
        let index = device.map(|device| device.index);
        let set = |name: &&str| Some(format!("{name}={}", env::var(name).ok()?));
        let variables: Vec<_> = LOGGED_VARIABLES.iter().filter_map(set).collect();
        MACHINE.log(Event::new("compile_variables").detail(variables.join(" ")));
        pass(Event { device: index, ..Event::new("compile").detail(&detail) })?;
        self.error = self.injected_error(index, &detail);
        self.target = Some(target);
        self.layout = Layout::on_ref(&self.signature);
        let Some(device) = device else { return Ok(self) };
        if self.signature.computes() {
            tempfile::tempdir().map_err(|error| Error::new("tmp_dir.cpp", "tmp_dir", error))?;
            self.arch = Some(compile_kernels(device)?.to_owned());
        }
        self.offload_copy = offload_copy;
        let lay_out = if offload_copy { Layout::with_offload_copy } else { Layout::in_parameters };
        self.layout = lay_out(&self.signature);
        Ok(self)
    }

    fn injected_error(&self, device: Option<usize>, detail: &str) -> Option<f32> {
        let has_rows = self.signature.inputs.iter().any(|input| input.dims.first() > Some(&1));
        let rows = if has_rows { "several" } else { "one" };
        let event = Event::new("miscompile").detail(format!("{detail} rows={rows}"));
        MACHINE.pass(Event { device, ..event }).err()?;
        Some(env::var("STAND_IN_MISCOMPILED_BY").map_or(1.0, |error| error.parse().unwrap()))
    }

    /// The inputs in the graph's order, used or not, then the outputs' parameters by index.
    pub fn parameters(&self) -> Vec<(String, Shape)> {
        let inputs = self.signature.inputs.iter().map(|input| (input.name.clone(), input.shape()));
        inputs.chain(self.layout.parameters.iter().cloned()).collect()
    }

    pub fn parameters_in_hash_order(&self) -> Vec<(String, Shape)> {
        let mut parameters = self.parameters();
        parameters.sort_by_key(|it| BuildHasherDefault::<DefaultHasher>::new().hash_one(&it.0));
        parameters
    }
}

/// Gives their architecture. Before 7.2 each compiling thread asks for that of its own current
/// device, and a new thread's is device 0.
fn compile_kernels(device: Device) -> Result<&'static str> {
    let arch = if release() < (7, 2, 0) { Device::numbered(0)? } else { device }.arch();
    if arch != device.arch() {
        let text =
            "Failed to load module: no kernel image is available for execution on the device";
        return Err(Error::new("targets/gpu/kernel.cpp", "load_module", text));
    }
    Ok(arch)
}
