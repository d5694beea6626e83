//! Standard operators that ONNX Runtime has and MIGraphX lacks.

use crate::error::{Error, Result};
use crate::release;

const IN_NO_RELEASE: &str = "AffineGrid Bernoulli BitShift BitwiseNot BitwiseOr BitwiseXor \
    BlackmanWindow CenterCropPad Col2Im Compress ConcatFromSequence DFT DeformConv Det \
    HammingWindow HannWindow MaxRoiPool MaxUnpool MelWeightMatrix Mish Optional OptionalGetElement \
    OptionalHasElement RMSNormalization RegexFullMatch STFT SequenceAt SequenceConstruct \
    SequenceEmpty SequenceErase SequenceInsert SequenceLength SequenceMap SplitToSequence \
    StringConcat StringNormalizer StringSplit TfIdfVectorizer";

const NOT_IN_6_2: &str =
    "BitwiseAnd GridSample NegativeLogLikelihoodLoss RotaryEmbedding Scan SoftmaxCrossEntropyLoss";

pub fn check_operator(operator: &str) -> Result {
    let is_in = |list: &str| list.split(' ').any(|name| name == operator);
    if is_in(IN_NO_RELEASE) || release() < (6, 3, 0) && is_in(NOT_IN_6_2) {
        let text = format!("Unknown operator: {operator}");
        return Err(Error::new("onnx/onnx_parser.cpp", "parse_graph", text));
    }
    Ok(())
}
