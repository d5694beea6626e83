//! A program's life: empty or parsed, perhaps quantized, then compiled or loaded.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};
use stand_in_machine::Event;

use crate::MACHINE;
use crate::context::Context;
use crate::element::Precision;
use crate::error::{Error, Result, pass};
use crate::hip::Device;
use crate::layout::Layout;
use crate::runtime::Model;
use crate::shape::Shape;
use crate::signature::{Signature, describe};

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
        let (layout, precision) = (Layout::on_ref(&signature), Precision::Fp32);
        let plan =
            Plan { signature, precision, layout, target: None, offload_copy: false, arch: None };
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
        pass(Event { device: index, ..Event::new("compile").detail(detail) })?;
        self.target = Some(target);
        let Some(device) = device else { return Ok(self) };
        if self.signature.computes() {
            tempfile::tempdir().map_err(|error| Error::new("tmp_dir.cpp", "tmp_dir", error))?;
            self.arch = Some(device.arch().to_owned());
        }
        self.offload_copy = offload_copy;
        let lay_out = if offload_copy { Layout::with_offload_copy } else { Layout::in_parameters };
        self.layout = lay_out(&self.signature);
        Ok(self)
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
