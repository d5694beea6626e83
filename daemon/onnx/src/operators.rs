//! Kinds of operator that several analyses tell apart.

/// Their result depends on their input's shape and not on its values.
pub const SHAPE_ONLY: &str = "Shape Size";

/// Each element of their result comes from the matching elements of their inputs.
pub const ELEMENTWISE: &str = "Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd \
    BitwiseNot BitwiseOr BitwiseXor Cast Ceil Celu Clip Cos Cosh Div Elu Equal Erf Exp Floor Gelu \
    Greater GreaterOrEqual HardSigmoid HardSwish IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Mean \
    Min Mish Mod Mul Neg Not Or PRelu Pow Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh \
    Softplus Softsign Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor";

/// Whether `op` is one of the words in `list`.
pub fn is_among(op: &str, list: &str) -> bool {
    list.split_ascii_whitespace().any(|word| word == op)
}

/// Whether the operator draws in every run.
pub fn is_random(op: &str) -> bool {
    op.starts_with("Random") || is_among(op, "Bernoulli Multinomial")
}
