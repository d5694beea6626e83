//! The messages of `onnx.proto`.

use pillion_protocol::DType;

include!(concat!(env!("OUT_DIR"), "/onnx.rs"));

/// Each is named `MESSAGE_FIELD`.
#[allow(dead_code, reason = "rewrites go by only some of them")]
pub(crate) mod tags {
    include!(concat!(env!("OUT_DIR"), "/tags.rs"));
}

/// ONNX's numbers for the types that we serve, which ONNX Runtime's API shares.
const TYPE_CODES: [(i32, DType); 14] = [
    (1, DType::Float32),
    (2, DType::UInt8),
    (3, DType::Int8),
    (4, DType::UInt16),
    (5, DType::Int16),
    (6, DType::Int32),
    (7, DType::Int64),
    (8, DType::Bytes),
    (9, DType::Bool),
    (10, DType::Float16),
    (11, DType::Float64),
    (12, DType::UInt32),
    (13, DType::UInt64),
    (16, DType::BFloat16),
];

pub fn dtype_of(code: i32) -> Option<DType> {
    TYPE_CODES.iter().find(|(known, _)| *known == code).map(|&(_, dtype)| dtype)
}

pub fn code_of(dtype: DType) -> Option<i32> {
    TYPE_CODES.iter().find(|(_, known)| *known == dtype).map(|&(code, _)| code)
}

pub fn is_standard(domain: &str) -> bool {
    matches!(domain, "" | "ai.onnx")
}

impl Graph {
    pub fn sparse_values(&self) -> impl Iterator<Item = &Tensor> {
        self.sparse_initializers.iter().flat_map(|sparse| &sparse.values)
    }
}

impl Value {
    pub fn of_tensor(name: &str, dtype: DType, dims: Vec<Dim>) -> Self {
        let (data_type, shape) = (code_of(dtype).unwrap_or(0), Some(Shape { dims }));
        Self {
            name: name.into(),
            kind: Some(Kind { tensor: Some(TensorKind { data_type, shape }) }),
        }
    }

    pub fn dtype(&self) -> Option<DType> {
        dtype_of(self.kind.as_ref()?.tensor.as_ref()?.data_type)
    }

    pub fn dims(&self) -> Option<&[Dim]> {
        Some(&self.kind.as_ref()?.tensor.as_ref()?.shape.as_ref()?.dims)
    }
}

impl Node {
    pub fn new(op: &str, inputs: &[&str], output: &str) -> Self {
        let inputs = inputs.iter().map(|&name| name.into()).collect();
        Self { op: op.into(), inputs, outputs: vec![output.into()], ..Self::default() }
    }

    pub fn is_standard(&self) -> bool {
        is_standard(&self.domain)
    }

    /// `None` for an optional input that is left out.
    pub fn input(&self, slot: usize) -> Option<&str> {
        self.inputs.get(slot).map(String::as_str).filter(|name| !name.is_empty())
    }

    pub fn attribute(&self, name: &str) -> Option<&Attribute> {
        self.attributes.iter().find(|attribute| attribute.name == name)
    }

    pub fn int(&self, name: &str) -> Option<i64> {
        self.attribute(name).map(Attribute::int)
    }

    /// Empty if it is absent.
    pub fn ints(&self, name: &str) -> &[i64] {
        self.attribute(name).map_or(&[], |it| &it.ints)
    }

    pub fn text(&self, name: &str) -> Option<&[u8]> {
        self.attribute(name).map(|it| &it.text[..])
    }

    /// `None` unless it is a `Cast` to a type that we serve.
    pub fn cast_type(&self) -> Option<DType> {
        dtype_of(self.int("to").filter(|_| self.op == "Cast")?.try_into().ok()?)
    }

    pub fn subgraphs(&self) -> impl Iterator<Item = &Graph> {
        self.attributes.iter().flat_map(|it| it.graph.as_deref().into_iter().chain(&it.graphs))
    }
}

impl Tensor {
    pub fn new(dtype: DType, dims: Vec<i64>, raw: impl IntoIterator<Item = u8>) -> Self {
        let (data_type, raw_data) = (code_of(dtype).unwrap_or(0), Some(raw.into_iter().collect()));
        Self { dims, data_type, raw_data, ..Self::default() }
    }

    pub fn dtype(&self) -> Option<DType> {
        dtype_of(self.data_type)
    }

    /// Of a `float32` tensor.
    pub fn as_float32(&self) -> Vec<f32> {
        match &self.raw_data {
            Some(raw) => raw.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect(),
            None => self.float_data.clone(),
        }
    }

    /// Of a `bool`, `int32` or `int64` tensor.
    pub fn as_int64(&self) -> Vec<i64> {
        match (&self.raw_data, self.dtype()) {
            (Some(raw), Some(DType::Bool)) => raw.iter().map(|&it| it.into()).collect(),
            (Some(raw), Some(DType::Int32)) => {
                raw.as_chunks().0.iter().map(|&it| i32::from_le_bytes(it).into()).collect()
            }
            (Some(raw), _) => raw.as_chunks().0.iter().copied().map(i64::from_le_bytes).collect(),
            (None, Some(DType::Int64)) => self.int64_data.clone(),
            (None, _) => self.int32_data.iter().map(|&it| it.into()).collect(),
        }
    }
}

impl SparseTensor {
    pub fn parts(&self) -> impl Iterator<Item = &Tensor> {
        self.values.iter().chain(&self.indices)
    }
}
