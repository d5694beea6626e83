//! Inputs that a request may leave out.

use pillion_protocol::{DType, Result};

use super::{Layout, Tensor};

/// The axes after the rows of what stands for no tensor. `pillion._triton` knows it by them too.
const NO_TENSOR: [usize; 8] = [0; 8];

/// What a model gets in place of such an input.
#[derive(Clone, Debug)]
pub enum LeftOut {
    /// An empty tensor whose layout [is absent](Layout::is_absent).
    Absent,
    Default(Tensor),
}

impl LeftOut {
    /// An absent one has the request's `rows`, so that it can share a batch.
    pub fn tensor(&self, dtype: Option<DType>, rows: usize) -> Result<Tensor> {
        let Self::Default(tensor) = self else {
            let shape = [rows].into_iter().chain(NO_TENSOR).collect();
            return Tensor::from_bytes(Layout { dtype: dtype.unwrap_or(DType::UInt8), shape }, &[]);
        };
        Ok(tensor.clone())
    }
}

impl PartialEq for LeftOut {
    fn eq(&self, other: &Self) -> bool {
        let content = |it: &Self| match it {
            Self::Absent => None,
            Self::Default(tensor) => Some((tensor.layout.clone(), tensor.data.to_vec())),
        };
        content(self) == content(other)
    }
}

impl Layout {
    pub fn is_absent(&self) -> bool {
        self.shape.get(1..) == Some(&NO_TENSOR)
    }
}
