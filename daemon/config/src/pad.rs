//! The `pad` setting, and what it means for one model's inputs.

use std::collections::BTreeMap;
use std::fmt;

use itertools::Itertools;
use pillion_protocol::{DType, Result, error, fail, limits};
use pillion_tensor::signature::{IndexedAxis, Port, Signature, find_port};
use pillion_tensor::{PADDED_AXES, PaddedAxis, Padding, about, values};
use serde::de::value::MapAccessDeserializer;
use serde::{Deserialize, Deserializer, de};

use super::values::Count;

/// Of one axis, and of their combinations over all. Each can then have a program compiled ahead.
const BUCKETS: usize = 256;
const A_TABLE: &str = "a table such as { axis = 1, buckets = [32, 64] }";

/// A table for each axis, in rising order.
#[derive(Clone, Debug, PartialEq)]
pub struct Pad(Vec<Table>);

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
struct Table {
    axis: Count<{ limits::RANK - 1 }>,
    buckets: Buckets,
    fill: Option<Fill>,
}

/// In rising order.
#[derive(Clone, Debug, PartialEq)]
struct Buckets(Vec<usize>);

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(untagged, expecting = "expected a number, or a table of numbers by input name")]
enum Fill {
    All(f64),
    ByInput(BTreeMap<String, f64>),
}

impl Pad {
    /// For sentences. Longer ones keep a CPU busy by themselves.
    pub fn automatic() -> Self {
        Self(vec![Table { axis: Count(1), buckets: Buckets(vec![32, 64, 128]), fill: None }])
    }

    fn new(mut tables: Vec<Table>) -> Result<Self, String> {
        if !(1..=PADDED_AXES).contains(&tables.len()) {
            return Err(format!("expected 1 to {PADDED_AXES} axes to pad, got {}", tables.len()));
        }
        tables.sort_by_key(|table| table.axis);
        if let Some(axis) = tables.iter().map(|table| table.axis.0).duplicates().next() {
            return Err(format!("axis {axis} has two tables; give all of its buckets in one"));
        }
        let count: usize = tables.iter().map(|table| table.buckets.0.len()).product();
        if count > BUCKETS {
            return Err(format!("expected at most {BUCKETS} combinations of buckets, got {count}"));
        }
        Ok(Self(tables))
    }

    /// Every input gets padded along those of the axes that are free in it. Which outputs to trim
    /// is still open.
    pub fn resolve(&self, signature: &Signature) -> Result<Padding> {
        let ports = &signature.inputs;
        let axes = self.0.iter().map(|table| table.resolve(ports)).collect::<Result<_>>()?;
        let fills = ports.iter().map(|port| self.fill(port)).collect::<Result<_>>()?;
        Ok(Padding { axes, fills, trims: Vec::new(), mask: None })
    }

    /// An input has one, since the padding of two axes meets in a corner.
    fn fill(&self, port: &Port) -> Result<Option<Vec<u8>>> {
        let tables = self.0.iter().filter(|table| port.is_free(table.axis.0)).collect_vec();
        if tables.is_empty() {
            return Ok(None);
        }
        let given = tables.iter().filter_map(|table| table.fill.as_ref()?.of(port));
        match given.dedup_by(|a, b| a.to_bits() == b.to_bits()).collect_vec()[..] {
            [] => encode(port, 0.0).map(Some),
            [value] => encode(port, value).map(Some),
            [first, second, ..] => fail!(
                InvalidRequest,
                "pad.fill: input {:?} has one fill for all of its axes, got {first} and {second}",
                port.name
            ),
        }
    }
}

impl Table {
    fn resolve(&self, ports: &[Port]) -> Result<PaddedAxis> {
        let axis = self.axis.0;
        if let Some(Fill::ByInput(fills)) = &self.fill {
            for name in fills.keys() {
                let index =
                    find_port(ports, "input", name, 0).map_err(|error| about("pad.fill", error))?;
                if !ports[index].is_free(axis) {
                    fail!(
                        InvalidRequest,
                        "pad.fill: input {name:?} is not padded, as its axis {axis} is not free"
                    );
                }
            }
        }
        let inputs = ports.iter().positions(|port| port.is_free(axis)).collect_vec();
        if inputs.is_empty() {
            let specs = ports.iter().map(Port::spec).join(", ");
            fail!(InvalidRequest, "pad: axis {axis} is free in no input; the inputs are {specs}");
        }
        Ok(PaddedAxis { axis, buckets: self.buckets.0.clone(), inputs, shortest: 1, step: 1 })
    }
}

impl Fill {
    fn of(&self, port: &Port) -> Option<f64> {
        match self {
            Self::All(value) => Some(*value),
            Self::ByInput(fills) => fills.get(&port.name).copied(),
        }
    }
}

fn encode(port: &Port, fill: f64) -> Result<Vec<u8>> {
    let name = &port.name;
    let dtype = port.dtype.filter(|&dtype| dtype != DType::Bytes);
    let dtype =
        dtype.ok_or_else(|| error!(InvalidRequest, "pad: input {name:?} does not hold numbers"))?;
    let bytes = values::encode(dtype, fill);
    let is_changed = !values::is_float(dtype) && values::decode(dtype, &bytes) != [fill];
    if is_changed || values::overflows(dtype, fill) {
        fail!(InvalidRequest, "pad.fill: input {name:?} is {dtype}, which cannot hold {fill}");
    }
    for indexed in &port.indexes {
        if let IndexedAxis::Fixed(length) = *indexed
            && !(-(length as f64)..length as f64).contains(&fill)
        {
            fail!(
                InvalidRequest,
                "pad.fill: input {name:?} holds indices below {length}, got {fill}"
            );
        }
    }
    Ok(bytes)
}

impl<'de> Deserialize<'de> for Buckets {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let counts = Vec::<Count<{ 1 << 24 }>>::deserialize(deserializer)?;
        let buckets = counts.into_iter().map(|count| count.0).sorted().dedup().collect_vec();
        if !(1..=BUCKETS).contains(&buckets.len()) {
            return Err(de::Error::custom(format!("expected 1 to {BUCKETS} buckets")));
        }
        Ok(Self(buckets))
    }
}

/// An untagged enum would lose the place and the cause of an error inside a table.
impl<'de> Deserialize<'de> for Pad {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(PadVisitor)
    }
}

struct PadVisitor;

impl<'de> de::Visitor<'de> for PadVisitor {
    type Value = Pad;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{A_TABLE}, or a list with one for each axis")
    }

    fn visit_map<A: de::MapAccess<'de>>(self, table: A) -> Result<Pad, A::Error> {
        Ok(Pad(vec![Table::deserialize(MapAccessDeserializer::new(table))?]))
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut list: A) -> Result<Pad, A::Error> {
        let mut tables = Vec::new();
        while let Some(entry) = list.next_element_seed(EntryVisitor)? {
            tables.push(match entry {
                Entry::Table(table) => table,
                Entry::Axis(axis) => match (list.next_element(), list.next_element()) {
                    (Ok(Some(buckets)), Ok(fill @ Some(_))) => Table { axis, buckets, fill },
                    _ => return Err(de::Error::custom(format!("expected {A_TABLE}"))),
                },
            });
        }
        Pad::new(tables).map_err(de::Error::custom)
    }
}

/// Of a list. Format version 1 also takes a table's values with no keys: `[1, [32, 64], 0]`.
enum Entry {
    Table(Table),
    Axis(Count<{ limits::RANK - 1 }>),
}

struct EntryVisitor;

impl<'de> de::DeserializeSeed<'de> for EntryVisitor {
    type Value = Entry;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Entry, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> de::Visitor<'de> for EntryVisitor {
    type Value = Entry;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(A_TABLE)
    }

    fn visit_map<A: de::MapAccess<'de>>(self, table: A) -> Result<Entry, A::Error> {
        Table::deserialize(MapAccessDeserializer::new(table)).map(Entry::Table)
    }

    fn visit_i64<E: de::Error>(self, axis: i64) -> Result<Entry, E> {
        let axis = de::Visitor::visit_i64::<E>(Count(0), axis);
        axis.map(Entry::Axis).map_err(|_| E::custom(format!("expected {A_TABLE}")))
    }
}
