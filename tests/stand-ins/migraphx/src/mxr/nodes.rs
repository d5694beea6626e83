//! Instructions like those of a real saved program, for whoever reads the file without MIGraphX.

use super::value::{Value, map};
use crate::context::SCRATCH_BYTES;
use crate::element::Element;
use crate::layout::Home;
use crate::program::{Plan, Target};
use crate::shape::Shape;
use crate::signature::Origin;

#[derive(Default)]
struct Nodes<'a>(Vec<Value<'a>>);

/// A node's name and shape.
type Operand = (String, Shape);

pub fn list(plan: &Plan) -> Value<'_> {
    if plan.signature.outputs.is_empty() {
        return Value::Nil;
    }
    let mut nodes = Nodes::default();
    let is_gpu = plan.target == Some(Target::Gpu);
    if is_gpu {
        let nothing = Shape::strided(Element::Float, &[], &[]);
        nodes.add("check_context::migraphx::gpu::context", &nothing, Value::EMPTY, &[]);
    }
    let scratch = (plan.arch.is_some() || plan.offload_copy).then(|| {
        let shape = Shape::standard(Element::Int8, &[SCRATCH_BYTES]);
        let operator = map! { "shape": &shape, "id": "main:scratch" };
        nodes.add("hip::hip_allocate_memory", &shape, operator, &[])
    });
    let temporary = |nodes: &mut Nodes, shape: &Shape| {
        nodes.add("load", shape, map! { "shape": shape, "offset": 0 }, scratch.as_slice())
    };

    // Scheduling leaves the parameters in no useful order.
    for (name, shape) in plan.parameters_in_hash_order() {
        nodes.push(&name, "@param", &shape, map! { "parameter": name.as_str() }, &[]);
    }
    let mut inputs = plan.parameters();
    let parameters = inputs.split_off(plan.signature.inputs.len());
    for input in inputs.iter_mut().filter(|_| plan.offload_copy) {
        let operands = [input.clone(), temporary(&mut nodes, &input.1)];
        *input = nodes.add("hip::copy_to_gpu", &input.1, Value::EMPTY, &operands);
    }

    let mut results = Vec::new();
    for (index, output) in plan.signature.outputs.iter().enumerate() {
        let placement = &plan.layout.results[index];
        let shape = &placement.shape;
        let mut result = match (&output.origin, placement.home, &plan.arch) {
            (&Origin::Input(input), ..) | (_, Home::Input(input), _) => inputs[input].clone(),
            (Origin::Constant(values), ..) => nodes.literal(index, shape, values, is_gpu),
            (_, Home::Parameter(parameter), Some(arch)) => {
                nodes.kernel(arch, &inputs, parameters[parameter].clone())
            }
            (_, _, Some(arch)) => {
                let destination = temporary(&mut nodes, shape);
                nodes.kernel(arch, &inputs, destination)
            }
            (_, _, None) if plan.target.is_none() => nodes.add("add", shape, Value::EMPTY, &inputs),
            (_, _, None) => {
                let operator = map! { "name": "add", "operator": Value::EMPTY };
                nodes.add("ref::op", shape, operator, &inputs)
            }
        };
        if result.1 != *shape {
            result = nodes.add("as_shape", shape, map! { "shape": shape }, &[result]);
        }
        if plan.offload_copy {
            result = nodes.add("hip::copy_from_gpu", shape, Value::EMPTY, &[result]);
        }
        results.push(result);
    }
    if plan.offload_copy {
        results[0] = nodes.add("hip::sync_stream", &results[0].1, Value::EMPTY, &results);
    }
    let shape = match &results[..] {
        [only] => only.1.clone(),
        all => Shape::tuple(all.iter().map(|result| result.1.clone()).collect()),
    };
    nodes.add("@return", &shape, Value::EMPTY, &results);
    Value::List(nodes.0)
}

impl<'a> Nodes<'a> {
    fn literal(&mut self, index: usize, shape: &Shape, values: &'a [u8], is_gpu: bool) -> Operand {
        let literal = map! { "shape": shape, "data": Value::binary(values) };
        if is_gpu {
            let id = Value::Text(format!("main:@literal:{index}"));
            let operator = map! { "literal": literal, "id": id };
            return self.add("hip::hip_copy_literal", shape, operator, &[]);
        }
        let result = self.add("@literal", shape, Value::EMPTY, &[]);
        if let Some(Value::Map(node)) = self.0.last_mut() {
            node.insert(4, ("literal", literal));
        }
        result
    }

    fn kernel(&mut self, arch: &str, inputs: &[Operand], destination: Operand) -> Operand {
        // The code is a list of numbers. Each below 128 takes one byte, so its text stays legible.
        let note = format!("amdgcn-amd-amdhsa--{arch}");
        let header = b"\x7fELF\x02\x01\x01\x40\x04\0\0\0\0\0\0\0\x03\0\xe0\0\xadamdhsa.target";
        let code = [header, &[0xd9, note.len() as u8][..], note.as_bytes(), b"\xaeamdhsa.version"];
        let shape = destination.1.clone();
        let operands = [inputs, &[destination]].concat();
        let operator = map! {
            "code_object": Value::list(code.concat().into_iter().map(usize::from)),
            "symbol_name": "stand_in_kernel",
            "global": shape.elements(),
            "local": 1024,
            "expected_inputs": Value::list(operands.iter().map(|operand| &operand.1)),
            "output": &shape,
            "output_arg": inputs.len(),
        };
        self.add("gpu::code_object", &shape, operator, &operands)
    }

    fn add(&mut self, name: &str, shape: &Shape, fields: Value<'a>, inputs: &[Operand]) -> Operand {
        let output = format!("@{}", self.0.len());
        self.push(&output, name, shape, fields, inputs);
        (output, shape.clone())
    }

    fn push(&mut self, id: &str, name: &str, shape: &Shape, fields: Value<'a>, inputs: &[Operand]) {
        self.0.push(map! {
            "output": id,
            "name": name,
            "shape": shape,
            "normalized": Value::Bool(false),
            "operator": fields,
            "inputs": Value::list(inputs.iter().map(|input| input.0.as_str())),
        });
    }
}
