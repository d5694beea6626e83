//! Shapes, and collections of them.

use std::ffi::{CString, c_char, c_uint};
use std::sync::Arc;

use super::{Array, Out, Text, item};
use crate::MACHINE;
use crate::element::Element;
use crate::error::Error;
use crate::handle::Handle;
use crate::shape::Shape;

pub type Shapes = Vec<Arc<Shape>>;
pub type ParameterShapes = Vec<(CString, Arc<Shape>)>;

export! {
    fn shape_create(out: Out<Handle<Shape>>, number: c_uint, lengths: Array<usize>, rank: usize) {
        let (element, lengths) = (Element::from_number(number)?, lengths.read(rank)?);
        // Having no lengths does not make a scalar.
        let empty = Shape::strided(element, &[], &[]);
        out.set(Handle::new(if rank == 0 { empty } else { Shape::standard(element, lengths) }))
    }

    fn shape_create_with_strides(
        out: Out<Handle<Shape>>,
        number: c_uint,
        lengths: Array<usize>,
        rank: usize,
        strides: Array<usize>,
        stride_count: usize,
    ) {
        if stride_count != rank {
            MACHINE.violation(format!("a shape has {rank} lengths and {stride_count} strides"));
        }
        let element = Element::from_number(number)?;
        out.set(Handle::new(Shape::strided(element, lengths.read(rank)?, strides.read(rank)?)))
    }

    fn shape_create_scalar(out: Out<Handle<Shape>>, number: c_uint) {
        out.set(Handle::new(Shape::standard(Element::from_number(number)?, &[])))
    }

    fn shape_destroy(shape: Handle<Shape>) {
        shape.destroy()
    }

    fn shape_lengths(out: Out<*const usize>, rank: Out<usize>, shape: Handle<Shape>) {
        let lengths = &shape.get()?.lengths;
        out.set(lengths.as_ptr()).and(rank.set(lengths.len()))
    }

    fn shape_strides(out: Out<*const usize>, rank: Out<usize>, shape: Handle<Shape>) {
        let strides = &shape.get()?.strides;
        out.set(strides.as_ptr()).and(rank.set(strides.len()))
    }

    fn shape_type(out: Out<c_uint>, shape: Handle<Shape>) {
        out.set(shape.get()?.element.number())
    }

    fn shape_bytes(out: Out<usize>, shape: Handle<Shape>) {
        out.set(shape.get()?.bytes())
    }

    fn shape_elements(out: Out<usize>, shape: Handle<Shape>) {
        out.set(shape.get()?.elements())
    }

    fn shape_standard(out: Out<bool>, shape: Handle<Shape>) {
        out.set(shape.get()?.is_standard())
    }

    fn shape_dynamic(out: Out<bool>, shape: Handle<Shape>) {
        shape.get().and_then(|_| out.set(false))
    }

    fn shape_equal(out: Out<bool>, shape: Handle<Shape>, other: Handle<Shape>) {
        out.set(shape.get()? == other.get()?)
    }

    fn shapes_size(out: Out<usize>, shapes: Handle<Shapes>) {
        out.set(shapes.get()?.len())
    }

    fn shapes_get(out: Out<Handle<Shape>>, shapes: Handle<Shapes>, index: usize) {
        out.set(shapes.lend(item(&shapes.get()?, index)?))
    }

    fn shapes_destroy(shapes: Handle<Shapes>) {
        shapes.destroy()
    }

    fn program_parameter_shapes_size(out: Out<usize>, shapes: Handle<ParameterShapes>) {
        out.set(shapes.get()?.len())
    }

    fn program_parameter_shapes_names(out: Out<*const c_char>, shapes: Handle<ParameterShapes>) {
        out.set_each(shapes.get()?.iter().map(|(name, _)| name.as_ptr()))
    }

    fn program_parameter_shapes_get(
        out: Out<Handle<Shape>>,
        shapes: Handle<ParameterShapes>,
        name: Text,
    ) {
        let (all, name) = (shapes.get()?, name.read());
        match all.iter().find(|(known, _)| known.to_bytes() == name.as_bytes()) {
            Some((_, shape)) => out.set(shapes.lend(shape)),
            None => Err(Error::new("api/api.cpp", "at", "unordered_map::at")),
        }
    }

    fn program_parameter_shapes_destroy(shapes: Handle<ParameterShapes>) {
        shapes.destroy()
    }
}
