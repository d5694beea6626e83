//! A tree of values whose maps keep their order.

use serde::{Serialize, Serializer};

use crate::shape::Shape;

#[derive(Clone)]
pub enum Value<'a> {
    Nil,
    Bool(bool),
    Number(usize),
    Text(String),
    Bytes(&'a [u8]),
    List(Vec<Value<'a>>),
    Map(Vec<(&'static str, Value<'a>)>),
}

macro_rules! map {
    ($($key:literal: $value:expr),* $(,)?) => { Value::Map(vec![$(($key, $value.into())),*]) };
}
pub(super) use map;

impl<'a> Value<'a> {
    /// Also what an empty map is written as.
    pub const EMPTY: Value<'a> = Value::List(Vec::new());

    /// Binary data is a list of chunks of up to 4 GiB.
    pub fn binary(bytes: &'a [u8]) -> Self {
        Value::List(vec![Value::Bytes(bytes)])
    }

    pub fn list(items: impl IntoIterator<Item: Into<Self>>) -> Self {
        Value::List(items.into_iter().map(Into::into).collect())
    }
}

impl From<usize> for Value<'_> {
    fn from(number: usize) -> Self {
        Value::Number(number)
    }
}

impl From<&str> for Value<'_> {
    fn from(text: &str) -> Self {
        Value::Text(text.to_owned())
    }
}

impl From<&Shape> for Value<'_> {
    fn from(shape: &Shape) -> Self {
        map! {
            "type": Value::Text(shape.element.name()),
            "sub_shapes": Value::list(&shape.parts),
            "lens": Value::list(shape.lengths.clone()),
            "strides": Value::list(shape.strides.clone()),
            "dynamic_dimensions": Value::EMPTY,
        }
    }
}

impl Serialize for Value<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match self {
            Value::Nil => out.serialize_none(),
            Value::Bool(value) => value.serialize(out),
            Value::Number(number) => number.serialize(out),
            Value::Text(text) => text.serialize(out),
            Value::Bytes(bytes) => out.serialize_bytes(bytes),
            Value::List(items) => items.serialize(out),
            Value::Map(entries) => out.collect_map(entries.iter().map(|it| (it.0, &it.1))),
        }
    }
}
