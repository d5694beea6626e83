//! The nodes that MIGraphX lacks, or gets wrong in a way that no [rewrite](crate::rewrites) mends.
//! `make test-operators` holds these rules to the real library.

use pillion_onnx::proto::Node;
use pillion_onnx::{Values, is_among, is_random};
use pillion_tensor::values::is_float;

use crate::build::version;
use crate::mxr::pads;

/// The standard operators that no known release has.
const LACKED: &str = "AffineGrid BitCast BitShift BitwiseNot BitwiseOr BitwiseXor BlackmanWindow \
    CausalConvWithState CenterCropPad Col2Im Compress ConcatFromSequence CumProd DFT DeformConv \
    DequantizePacked Det Expm1 GeGLU GroupedMatMul HammingWindow HannWindow ImageDecoder \
    LinearAttention Log1p LogCumSumExp MaxRoiPool MaxUnpool MelWeightMatrix Optional \
    OptionalGetElement OptionalHasElement Pack RMSNormalization RegexFullMatch STFT SequenceAt \
    SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength SequenceMap \
    SplitToSequence StringConcat StringNormalizer StringSplit SwiGLU Swish TensorScatter \
    TfIdfVectorizer Unpack";
/// Those that came with MIGraphX 2.11, in ROCm 6.3.
const LACKED_IN_2_10: &str = "BitwiseAnd GridSample Scan";
/// What the newest known release has of the domain `com.microsoft`.
const OF_MICROSOFT: &str = "Attention BiasAdd BiasGelu BiasSplitGelu DequantizeLinear FastGelu Gelu \
    GroupNorm GroupQueryAttention MatMulBnb4 MatMulIntegerToFloat MatMulNBits MultiHeadAttention \
    NhwcConv QLinearAdd QLinearAveragePool QLinearConcat QLinearGlobalAveragePool QLinearLeakyRelu \
    QLinearMul QLinearSigmoid QuantizeLinear QuickGelu RotaryEmbedding SkipLayerNormalization \
    SkipSimplifiedLayerNormalization";

/// Says so if MIGraphX would refuse the node. A later release may not.
pub fn lacks(node: &Node) -> Option<String> {
    let op = &*node.op;
    let what = match (&*node.domain, op) {
        ("com.microsoft", _) if is_among(op, OF_MICROSOFT) => return None,
        (domain, _) if !node.is_standard() => format!("{domain}.{op}"),
        _ if is_among(op, LACKED) => op.into(),
        _ if is_among(op, LACKED_IN_2_10) && version().is_ok_and(|it| it.starts_with("2.10.")) => {
            op.into()
        }
        (_, "MaxPool") if node.outputs.iter().skip(1).any(|name| !name.is_empty()) => {
            "MaxPool's indices".into()
        }
        _ => return None,
    };
    Some(format!("MIGraphX lacks {what}"))
}

/// Says how, if MIGraphX could give the node another answer than ONNX does.
pub fn differs(node: &Node, values: &Values<'_>) -> Option<String> {
    let op = &*node.op;
    let first_set = |names: &[&'static str]| {
        let is_set = |it: &pillion_onnx::proto::Attribute| it.int != Some(0);
        names.iter().copied().find(|name| node.attribute(name).is_some_and(is_set))
    };
    let ignores = |names| first_set(names).map(|name| format!("ignores `{name}` of {op}"));
    let constant = |slot| values.constant(node.input(slot)?);
    let when = |is_so: bool, how: &str| is_so.then(|| how.to_owned());
    let how = match op {
        // It goes by the name alone.
        _ if values.is_function(node) => Some(format!("does not read the model's function {op}")),
        _ if !node.is_standard() => None,
        "NonMaxSuppression" | "NonZero" => return Some(pads(op)),
        "Unique" => Some("gives the results of Unique a fixed size".into()),
        _ if is_random(op) => Some(format!("does not draw the numbers of {op} as ONNX does")),
        "Attention" | "RotaryEmbedding" => Some(format!("takes {op} for Microsoft's of that name")),
        "NegativeLogLikelihoodLoss" | "SoftmaxCrossEntropyLoss" => {
            Some(format!("gets the ignored index and the second result of {op} wrong"))
        }
        "ReduceLogSumExp" => Some("lets ReduceLogSumExp overflow".into()),
        "BatchNormalization" => ignores(&["training_mode"]),
        "GRU" | "LSTM" | "RNN" => {
            ignores(&["activation_alpha", "activation_beta", "clip", "input_forget"])
        }
        "Dropout" => when(
            node.input(2).is_some() && constant(2).is_none_or(|it| it.as_int64() != [0]),
            "ignores the training mode of Dropout",
        ),
        "ConvTranspose" => when(
            !node.ints("output_shape").is_empty(),
            "misplaces the result of a ConvTranspose with `output_shape`",
        ),
        "Equal" => when(
            node.inputs.iter().any(|name| values.float(name).is_some_and(f64::is_infinite))
                && (node.inputs.iter().filter_map(|name| values.producer(name)))
                    .any(|it| is_among(&it.op, "ReduceMax ReduceMin")),
            "never gives an infinity from ReduceMax or ReduceMin, which the model tests for",
        ),
        "ConvInteger" => when(
            node.input(2).or(node.input(3)).is_some(),
            "misreads the zero points of ConvInteger",
        ),
        "AveragePool" | "LpPool" | "MaxPool" => when(
            node.int("ceil_mode") > Some(0) && may_start_in_padding(node),
            "keeps the last window of a pool with `ceil_mode`, even if it lies wholly in the padding",
        ),
        // The body's inputs are the round, the condition and the carried values.
        "Loop" => when(
            node.subgraphs().any(|body| node.outputs.len() + 2 > body.inputs.len()),
            "gives the scan outputs of a Loop a fixed number of rows",
        ),
        "Mod" => when(
            node.int("fmod") < Some(1) && values.dtype(node.input(0)?).is_some_and(is_float),
            "gives NaN for the Mod of an infinity",
        ),
        "Pad" => when(
            constant(1)
                .iter()
                .flat_map(|it| it.as_int64())
                .chain(node.ints("pads").to_vec())
                .any(|it| it < 0),
            "gets the negative lengths of Pad wrong",
        ),
        "Resize" if values.opset < 11 && node.text("mode").is_none_or(|it| it == b"nearest") => {
            when(
                constant(1).is_none_or(|scales| scales.as_float32().iter().any(|&it| it < 1.0)),
                "picks other neighbours when a Resize of opset 10 shrinks",
            )
        }
        "Resize" if !node.ints("axes").is_empty() => Some("ignores `axes` of Resize".into()),
        "Resize" if node.text("keep_aspect_ratio_policy").is_some_and(|it| it != b"stretch") => {
            Some("ignores `keep_aspect_ratio_policy` of Resize".into())
        }
        "Resize" => ignores(&["antialias"]),
        "SpaceToDepth" => when(node.text("mode") == Some(b"CRD"), "ignores `mode` of SpaceToDepth"),
        _ => None,
    };
    how.map(|how| format!("MIGraphX {how}"))
}

/// For some size of its input.
fn may_start_in_padding(pool: &Node) -> bool {
    let kernel = pool.ints("kernel_shape");
    let of = |name, at: usize, default| pool.ints(name).get(at).copied().unwrap_or(default);
    let overhangs = |(axis, &size): (usize, &i64)| {
        let reach = size.saturating_sub(1).saturating_mul(of("dilations", axis, 1));
        of("strides", axis, 1).saturating_add(of("pads", kernel.len() + axis, 0)) - 1 > reach
    };
    pool.text("auto_pad").is_some_and(|it| it.starts_with(b"SAME"))
        || kernel.iter().enumerate().any(overhangs)
}
