//! A compiled program, matched to its model's inputs and outputs.

use std::sync::mpsc;

use parking_lot::Mutex;
use pillion_memory::device::{self, Dependents};
use pillion_protocol::{Result, error, fail};
use pillion_tensor::Layout;
use pillion_tensor::signature::Signature;

use super::program::{Bindings, Parameter, Program};

pub struct Loaded {
    pub inputs: Vec<Layout>,
    pub outputs: Vec<Layout>,
    /// One for each of the program's parameters.
    pub roles: Vec<Role>,
    /// Captures of its runs, which must go before it does.
    pub graphs: Dependents,
    /// Held to start a run, as runs share scratch memory.
    pub bindings: Mutex<Bindings>,
    pub program: Program,
}

#[derive(Clone, Copy)]
pub enum Role {
    Input(usize),
    /// It is exactly this output, dense and row-major.
    Output(usize),
    /// Outputs lie in it in some other way.
    Indirect,
}

impl Loaded {
    pub fn new(program: Program, signature: &Signature, inputs: &[Layout]) -> Result<Self> {
        // Outputs are matched by position, and MIGraphX leaves out any that it does not compute.
        if program.outputs.len() != signature.outputs.len() {
            fail!(
                ModelError,
                "MIGraphX gives {} outputs for the model's {}",
                program.outputs.len(),
                signature.outputs.len()
            );
        }
        let mut outputs = Vec::new();
        for (port, given) in signature.outputs.iter().zip(&program.outputs) {
            let mut layout = given.layout.clone();
            if port.shape.as_ref().is_some_and(Vec::is_empty) && layout.elements() == 1 {
                layout.shape.clear();
            }
            if let Some(dtype) = port.dtype.filter(|&dtype| dtype != layout.dtype) {
                fail!(ModelError, "MIGraphX gives {layout} for {:?}, which is {dtype}", port.name);
            }
            outputs.push(layout);
        }

        let role = |parameter: &Parameter| match parameter.output {
            Some(index) => {
                let is_dense = |shape: &&super::library::Strided| {
                    shape.is_row_major() && shape.bytes == parameter.bytes
                };
                let is_whole = program.outputs.get(index).filter(is_dense).is_some();
                Ok(if is_whole { Role::Output(index) } else { Role::Indirect })
            }
            None => input_role(parameter, signature, inputs),
        };
        let roles: Vec<_> = program.parameters.iter().map(role).collect::<Result<_>>()?;
        let (graphs, bindings) = Default::default();
        Ok(Self { inputs: inputs.to_vec(), outputs, roles, graphs, bindings, program })
    }

    pub fn takes_only_inputs(&self) -> bool {
        self.roles.iter().all(|role| matches!(role, Role::Input(_)))
    }
}

impl Drop for Loaded {
    /// Graphs are destroyed on another thread, and MIGraphX frees the program's memory on this one.
    fn drop(&mut self) {
        self.graphs.invalidate();
        let (passed, wait) = mpsc::channel::<()>();
        device::release(move || drop(passed));
        let _ = wait.recv();
    }
}

fn input_role(parameter: &Parameter, signature: &Signature, inputs: &[Layout]) -> Result<Role> {
    let name = &parameter.name;
    let at = signature.inputs.iter().position(|port| port.name.as_bytes() == name.as_bytes());
    let (at, shape) = at
        .zip(parameter.shape.as_ref())
        .ok_or_else(|| error!(ModelError, "the program has an unknown input {name:?}"))?;
    if !shape.is_row_major() {
        fail!(ModelError, "the program takes {name:?} in an order other than row-major");
    }
    if shape.layout.dtype != inputs[at].dtype || parameter.bytes != inputs[at].size()? {
        fail!(
            ModelError,
            "the program takes {name:?} as {}, and not as {}",
            shape.layout,
            inputs[at]
        );
    }
    Ok(Role::Input(at))
}
