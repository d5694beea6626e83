//! The tags of onnx.proto that rewrites go by.

pub const MODEL_GRAPH: u32 = 7;
pub const GRAPH_NODE: u32 = 1;
pub const GRAPH_INPUT: u32 = 11;
pub const GRAPH_OUTPUT: u32 = 12;
pub const GRAPH_VALUE_INFO: u32 = 13;
pub const NODE_INPUT: u32 = 1;
pub const NODE_ATTRIBUTE: u32 = 5;
pub const ATTRIBUTE_GRAPH: u32 = 6;
pub const ATTRIBUTE_GRAPHS: u32 = 11;
pub const VALUE_NAME: u32 = 1;
pub const VALUE_TYPE: u32 = 2;
pub const TYPE_TENSOR: u32 = 1;
pub const TENSOR_SHAPE: u32 = 2;
pub const SHAPE_DIM: u32 = 1;
pub const DIM_LENGTH: u32 = 1;
pub const DIM_NAME: u32 = 2;
