//! Which rule each operator has.

use super::call::Call;
use super::expr::{Expr, Kind};
use super::value::{Outcome, RANDOM, Stop, Value};
use super::{batched, elementwise, images, indexing, pieces, products, reductions, shapes};
use crate::operators::{ELEMENTWISE, is_among, is_random};

/// Before it, operators broadcast by other rules.
const OLDEST_OPSET: i64 = 7;

/// Each of the node's outputs, as far as the rule goes.
pub fn apply(call: &Call<'_>) -> Outcome<Vec<Value>> {
    match call.node.domain.as_str() {
        "ai.onnx.ml" => machine_learning(call),
        "com.microsoft" => microsoft(call),
        _ if call.node.is_standard() && call.opset >= OLDEST_OPSET => standard(call),
        _ => Err(Stop::NoRule),
    }
}

/// For an operator that mixes the rows of any input that has them, whatever is known of that.
pub fn mixes_any_rows(op: &str) -> Option<Stop> {
    if op.starts_with("DynamicQuantize") {
        Some(Stop::Mixes("takes its scale from all the rows of a batch"))
    } else if is_among(op, "NonMaxSuppression NonZero Unique") {
        Some(Stop::Mixes("has a result whose size depends on all the rows of a batch"))
    } else {
        is_random(op).then_some(RANDOM)
    }
}

fn standard(call: &Call<'_>) -> Outcome<Vec<Value>> {
    let only_output = match call.op() {
        "Dropout" => return elementwise::dropout(call),
        "GRU" | "LSTM" | "RNN" => return batched::recurrent(call),
        "LayerNormalization" | "RMSNormalization" | "SimplifiedLayerNormalization" => {
            return reductions::layer_normalization(call);
        }
        "Split" => return pieces::split(call),
        "STFT" => return batched::row_by_row(call, &[4]),
        "TopK" => return reductions::top_k(call),

        "Identity" => call.raw(0).cloned(),
        "CastLike" => elementwise::cast_like(call),
        "DequantizeLinear" | "QuantizeLinear" => elementwise::quantize(call),

        "Constant" => shapes::constant(call),
        "ConstantOfShape" => shapes::constant_of_shape(call),
        "Expand" => shapes::expand(call),
        "Flatten" => shapes::flatten(call),
        "Range" => shapes::range(call),
        "Reshape" => shapes::reshape(call),
        "Shape" => shapes::shape(call),
        "Size" => shapes::size(call),
        "Squeeze" => shapes::squeeze(call),
        "Tile" => shapes::tile(call),
        "Transpose" => shapes::transpose(call),
        "Unsqueeze" => shapes::unsqueeze(call),

        "Concat" => pieces::concat(call),
        "Pad" => pieces::pad(call),
        "SequenceAt" => pieces::sequence_at(call),
        "Slice" => pieces::slice(call),
        "SplitToSequence" => pieces::split_to_sequence(call),

        "Gather" => indexing::gather(call),
        "GatherElements" => indexing::gather_elements(call),
        "GatherND" => indexing::gather_nd(call),
        "OneHot" => indexing::one_hot(call),
        "Scatter" | "ScatterElements" => indexing::scatter_elements(call),
        "ScatterND" => indexing::scatter_nd(call),

        "ArgMax" | "ArgMin" => reductions::arg_extreme(call),
        "BatchNormalization" => reductions::batch_normalization(call),
        "CumProd" | "CumSum" => reductions::cumulative(call),
        "Det" => call.only(0)?.without(&[call.raw(0)?.axis(-2)?, call.raw(0)?.axis(-1)?]),
        "GroupNormalization" | "InstanceNormalization" | "LRN" => reductions::from_axis(call, 1),
        "Hardmax" | "LogSoftmax" | "Softmax" => reductions::softmax(call),
        "LpNormalization" => reductions::along_axis(call, call.int("axis", -1)),
        "MeanVarianceNormalization" => reductions::mean_variance_normalization(call),
        "Trilu" => reductions::from_axis(call, -2),

        "Einsum" => products::einsum(call),
        "Gemm" => products::gemm(call, [0, 1], 2),
        "MatMul" => products::matmul(&call.data(0)?, &call.data(1)?),
        "MatMulInteger" => products::quantized_matmul(call, [0, 1], &[2]),
        "QLinearMatMul" => products::quantized_matmul(call, [0, 3], &[1, 2, 6, 7]),

        "AveragePool" | "LpPool" | "MaxPool" => images::pool(call),
        "Conv" | "ConvInteger" => images::convolution(call, 1),
        "ConvTranspose" => images::transposed_convolution(call),
        "DepthToSpace" | "SpaceToDepth" => images::shuffle_blocks(call),
        "GlobalAveragePool" | "GlobalLpPool" | "GlobalMaxPool" => global_pool(call),
        "QLinearConv" => images::convolution(call, 3),
        "Resize" | "Upsample" => images::resize(call),

        "Attention" => batched::standard_attention(call),
        "DeformConv" => batched::deformable_convolution(call),
        "GridSample" => batched::grid_sample(call),
        "ReverseSequence" => batched::reverse_sequence(call),
        "RotaryEmbedding" => batched::rotary_embedding(call),

        op if is_among(op, ELEMENTWISE) => elementwise::any(call),
        op if is_among(op, reductions::REDUCTIONS) => reductions::reduce(call),
        _ => Err(Stop::NoRule),
    };
    Ok(vec![only_output?])
}

/// What ONNX Runtime's optimiser and quantiser write.
fn microsoft(call: &Call<'_>) -> Outcome<Vec<Value>> {
    let is_channels_first = call.int("channels_last", 0) == 0;
    let only_output = match call.op() {
        "EmbedLayerNormalization" => return batched::embed_layer_normalization(call),
        "SkipLayerNormalization" | "SkipSimplifiedLayerNormalization" => {
            return reductions::skip_layer_normalization(call);
        }
        "BiasGelu" | "FastGelu" | "Gelu" | "QLinearAdd" | "QLinearLeakyRelu" | "QLinearMul"
        | "QLinearSigmoid" | "QuickGelu" => reductions::with_further_inputs(call, call.data(0)?, 1),
        "DequantizeLinear" | "QuantizeLinear" => elementwise::quantize(call),
        "Attention" => {
            batched::attention(call, &[0], &[3, 5]).and_then(|it| without_past(call, 4, it))
        }
        "MultiHeadAttention" => {
            batched::attention(call, &[0, 1, 2], &[4, 5]).and_then(|it| without_past(call, 6, it))
        }
        "FusedConv" => {
            call.is_shared_but(&[0, 3])?;
            reductions::with_further_inputs(call, images::convolve(call, 1)?, 3)
        }
        "FusedGemm" | "FusedMatMul" => products::gemm(call, [0, 1], 2),
        "QGemm" => call.is_shared_but(&[0]).and_then(|()| products::gemm(call, [0, 3], 6)),
        "MatMulNBits" => call.only(0)?.resized(call.raw(0)?.axis(-1)?, call.int("N", 0).into()),
        "GridSample" => batched::grid_sample(call),
        "QLinearAveragePool" if is_channels_first => images::pool(call),
        "QLinearGlobalAveragePool" if is_channels_first => global_pool(call),
        _ => Err(Stop::NoRule),
    };
    Ok(vec![only_output?])
}

fn machine_learning(call: &Call<'_>) -> Outcome<Vec<Value>> {
    match call.op() {
        "Binarizer" | "LabelEncoder" => Ok(vec![call.only(0)?]),
        "Imputer" | "Normalizer" | "Scaler" => Ok(vec![reductions::from_axis(call, 1)?]),
        "ArrayFeatureExtractor" if call.raw(0)?.rank()? == 2 => {
            Ok(vec![call.only(0)?.resized(1, Expr::fresh(Kind::Length))?])
        }
        "OneHotEncoder" => Ok(vec![call.only(0)?.with_new_axis(-1, Expr::fresh(Kind::Length))?]),
        "LinearClassifier" | "SVMClassifier" | "TreeEnsembleClassifier" => {
            batched::row_by_row(call, &[1, 2])
        }
        "LinearRegressor" | "SVMRegressor" | "TreeEnsemble" | "TreeEnsembleRegressor" => {
            batched::row_by_row(call, &[2])
        }
        _ => Err(Stop::NoRule),
    }
}

fn global_pool(call: &Call<'_>) -> Outcome {
    reductions::to_one(call.only(0)?, 2..call.raw(0)?.rank()?)
}

fn without_past(call: &Call<'_>, past: usize, output: Value) -> Outcome {
    if call.has(past) { Err(Stop::Unclear) } else { Ok(output) }
}
