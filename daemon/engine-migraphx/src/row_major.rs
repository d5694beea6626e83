//! Has MIGraphX compile a program whose outputs are row-major.
//!
//! Where it changes a convolution's layout, it keeps each output's strides as they were parsed, a
//! last transposition included. Its operator `layout` asks for an order, at the cost of at most one
//! kernel. ONNX has no such operator and the C API cannot reach a parsed program's results, so it is
//! added to the saved form.

use pillion_protocol::DType;
use rmpv::ValueRef as Value;

use crate::library::Strided;

/// An output's index and its number of axes.
pub type Output = (usize, usize);

pub fn outputs_to_order(shapes: &[Strided]) -> Vec<Output> {
    use DType::*;
    // A GPU would take the other types through float32.
    let is_exact =
        |dtype| matches!(dtype, Float32 | Float16 | BFloat16 | Int32 | Int8 | UInt8 | Bool);
    let wanted = |shape: &Strided| !shape.is_row_major() && is_exact(shape.layout.dtype);
    let shapes = shapes.iter().enumerate().filter(|(_, shape)| wanted(shape));
    shapes.map(|(index, shape)| (index, shape.layout.shape.len())).collect()
}

/// `saved` is a program that is not compiled. `None` if it is laid out in some unknown way.
pub fn order_outputs(mut saved: &[u8], outputs: &[Output]) -> Option<Vec<u8>> {
    let names: Vec<_> = outputs.iter().map(|(index, _)| format!("row_major_{index}")).collect();
    let mut edited = Vec::with_capacity(saved.len() + 1024 * outputs.len());
    let mut program = rmpv::decode::read_value_ref(&mut saved).ok()?;
    let nodes = list(field(field(field(&mut program, "modules")?, "main")?, "nodes")?)?;
    let mut last = nodes.pop()?;
    if *field(&mut last, "name")? != Value::from("@return") {
        return None;
    }
    for (&(index, rank), name) in outputs.iter().zip(&names) {
        let result = list(field(&mut last, "inputs")?)?.get_mut(index)?;
        nodes.push(layout(name, std::mem::replace(result, name.as_str().into()), rank));
    }
    nodes.push(last);
    rmpv::encode::write_value_ref(&mut edited, &program).ok()?;
    Some(edited)
}

/// MIGraphX works a node's shape out as it loads it.
fn layout<'a>(name: &'a str, input: Value<'a>, rank: usize) -> Value<'a> {
    let permutation = Value::Array((0..rank as u64).map(Value::from).collect());
    Value::Map(vec![
        ("output".into(), name.into()),
        ("name".into(), "layout".into()),
        ("normalized".into(), Value::Boolean(false)),
        ("operator".into(), Value::Map(vec![("permutation".into(), permutation)])),
        ("inputs".into(), Value::Array(vec![input])),
    ])
}

fn field<'a, 'b>(map: &'b mut Value<'a>, name: &'a str) -> Option<&'b mut Value<'a>> {
    let Value::Map(fields) = map else { return None };
    fields.iter_mut().find(|(key, _)| *key == Value::from(name)).map(|(_, value)| value)
}

fn list<'a, 'b>(value: &'b mut Value<'a>) -> Option<&'b mut Vec<Value<'a>>> {
    let Value::Array(items) = value else { return None };
    Some(items)
}
