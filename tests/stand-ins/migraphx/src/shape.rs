//! Shapes, with strides in elements.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::element::Element;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shape {
    pub element: Element,
    pub lengths: Vec<usize>,
    pub strides: Vec<usize>,
    /// Of a tuple.
    pub parts: Vec<Shape>,
}

impl Shape {
    pub fn strided(element: Element, lengths: &[usize], strides: &[usize]) -> Shape {
        Shape { element, lengths: lengths.into(), strides: strides.into(), parts: Vec::new() }
    }

    /// Row-major. With no dimensions it is a scalar, which has one axis of stride 0.
    pub fn standard(element: Element, dims: &[usize]) -> Shape {
        if dims.is_empty() {
            return Shape::strided(element, &[1], &[0]);
        }
        let stride = |axis: usize| dims[axis + 1..].iter().product();
        Shape::strided(element, dims, &(0..dims.len()).map(stride).collect::<Vec<_>>())
    }

    pub fn tuple(parts: Vec<Shape>) -> Shape {
        Shape { parts, ..Shape::strided(Element::Tuple, &[], &[]) }
    }

    pub fn permuted(&self, axes: &[usize]) -> Shape {
        let pick = |values: &[usize]| axes.iter().map(|&axis| values[axis]).collect::<Vec<_>>();
        Shape::strided(self.element, &pick(&self.lengths), &pick(&self.strides))
    }

    pub fn elements(&self) -> usize {
        if self.lengths.is_empty() { 0 } else { self.lengths.iter().product() }
    }

    /// From the first element to the end of the last.
    pub fn bytes(&self) -> usize {
        if self.elements() == 0 {
            return self.parts.iter().map(Shape::bytes).sum();
        }
        let last: usize = self.axes().map(|(length, stride)| (length - 1) * stride).sum();
        (last + 1) * self.element.size()
    }

    pub fn is_standard(&self) -> bool {
        let standard = Shape::standard(self.element, &self.lengths);
        self.parts.is_empty()
            && self.axes().zip(standard.strides).all(|(axis, plain)| axis.0 == 1 || axis.1 == plain)
    }

    /// Writes row-major `values` to where the strides put them.
    pub fn scatter(&self, values: &[u8], destination: &mut [u8]) {
        if self.is_standard() {
            return destination[..values.len()].copy_from_slice(values);
        }
        let size = self.element.size();
        for (mut index, value) in values.chunks(size).enumerate() {
            let mut offset = 0;
            for (length, stride) in self.axes().rev() {
                offset += index % length * stride;
                index /= length;
            }
            destination[offset * size..][..size].copy_from_slice(value);
        }
    }

    fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> {
        self.lengths.iter().copied().zip(self.strides.iter().copied())
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        fn list(items: &[impl ToString]) -> String {
            items.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
        }
        if !self.parts.is_empty() {
            return write!(out, "[{}]", list(&self.parts));
        }
        let (lengths, strides) = (list(&self.lengths), list(&self.strides));
        write!(out, "{}, {{{lengths}}}, {{{strides}}}", self.element.name())
    }
}
