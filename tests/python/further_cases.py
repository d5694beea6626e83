"""Operator cases that the `onnx` package lacks: old opsets, and exporters' attributes."""

from itertools import product

import numpy as np
import onnx

TYPES = {"float32": "float", "int64": "int64"}
random = np.random.default_rng(1)


def floats(*shape):
    return random.normal(size=shape).astype(np.float32)


def case(nodes, opset=17, outputs="y", constants=None, domains="", **feeds):
    """`nodes` is in ONNX's text format. The outputs' types are left to the engine."""
    ports = ", ".join(f"{TYPES[it.dtype.name]}{list(it.shape)} {n}" for n, it in feeds.items())
    head = f'<ir_version: 8, opset_import: ["": {opset}{domains}]>'
    text = f"{head} case ({ports.replace('[]', '')}) => ({outputs}) {{ {nodes} }}"
    model = onnx.parser.parse_model(text)
    for name, value in (constants or {}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return f"{nodes} in opset {opset}{domains}", model, feeds


def convolutions():
    x, constants = floats(1, 2, 5, 6), {"w": floats(2, 2, 3, 3), "b": floats(2)}
    pads = ([0, 0, 0, 0], [1, 1, 1, 1], [0, 1, 2, 0])
    settings = [
        f"strides = [{stride}, 2], dilations = [{gap}, 1], pads = {pad}, output_padding = {out}"
        for stride, gap, pad, out in product((2, 3), (1, 2), pads, ([0, 0], [1, 1], [0, 1]))
    ]
    settings += ["strides = [3, 3], pads = [1, 1, 1, 1], output_padding = [2, 2]"]
    settings += [f"strides = [2, 2], output_shape = {it}" for it in ([11, 13], [10, 12], [12, 14])]
    settings += ["strides = [2, 2], output_shape = [10, 12], pads = [1, 1, 1, 1]"]
    modes = [f'strides = [2, 2], auto_pad = "{it}"' for it in ("SAME_UPPER", "SAME_LOWER", "VALID")]
    for it in settings + modes:
        yield case(f"y = ConvTranspose <{it}> (x, w, b)", constants=constants, x=x)
    for it in [*modes, "pads = [0, 1, 2, 0], dilations = [2, 1]"]:
        yield case(f"y = Conv <{it}> (x, w, b)", constants=constants, x=x)


def pools():
    x = floats(1, 2, 6, 7)
    paddings = ["pads = [0, 0, 0, 0]", "pads = [1, 1, 1, 1]", "pads = [0, 0, 1, 1]"]
    paddings += ['auto_pad = "SAME_UPPER"', 'auto_pad = "SAME_LOWER"']
    for (kernel, stride), padding, ceil in product(((2, 2), (3, 2), (2, 3)), paddings, (0, 1)):
        common = f"kernel_shape = {[kernel] * 2}, strides = {[stride] * 2}, {padding}"
        for op, more in (("Max", ""), ("Average", ""), ("Average", ", count_include_pad = 1")):
            # ONNX Runtime refuses a negative padding here.
            if op != "Max" or "SAME" not in padding or kernel >= stride:
                yield case(f"y = {op}Pool <{common}, ceil_mode = {ceil}{more}> (x)", 19, x=x)


def resizes():
    x = floats(1, 2, 5, 6)
    coordinates = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
    roundings = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    modes = ['mode = "linear"', *(f'nearest_mode = "{it}"' for it in roundings)]
    for factor in (2, 1.5, 0.6):
        scales = {"s": np.array([1, 1, factor, factor], np.float32)}
        for mode, coordinate in product(modes, coordinates):
            settings = f'{mode}, coordinate_transformation_mode = "{coordinate}"'
            yield case(f'y = Resize <{settings}> (x, "", s) # by {factor}\n', 18, "y", scales, x=x)
        for (op, opset), mode in product((("Resize", 10), ("Upsample", 9)), ("nearest", "linear")):
            if op == "Resize" or factor > 1:
                nodes = f'y = {op} <mode = "{mode}"> (x, s) # by {factor}\n'
                yield case(nodes, opset, constants=scales, x=x)
    yield case('y = Upsample <mode = "linear", scales = [1.0, 1.0, 2.0, 2.0]> (x)', 7, x=x)
    yield case('y = Resize <mode = "linear", antialias = 1> (x, "", s)', 18, "y", scales, x=x)
    scales = {"s": np.array([1, 1, 2, 3], np.float32)}
    yield case('y = Resize <axes = [0, 1, 3, 2]> (x, "", s)', 18, "y", scales, x=x)


def loops():
    def loop(operands, more=""):
        return f"""{"y, all" if more else "y"} = Loop ({operands}, x) <body =
            round (int64 i, bool go, float[1] a) => (bool again, float[1] b {more}) {{
                b = Add(a, one)  c = Identity(b)
                less = Less(b, limit)  again = Squeeze(less) }}>"""

    x, scan = np.zeros(1, np.float32), ", float[1] c"
    for limit in (4, 25):
        constants = {"one": np.float32([1]), "limit": np.float32([limit]), "yes": True, "most": 20}
        for count, more in product(('""', "most", "n"), ("", scan)):
            feeds = {"x": x, "n": np.array(20)} if count == "n" else {"x": x}
            nodes = loop(f"{count}, yes", more) + f" # up to {limit}\n"
            yield case(nodes, 17, "y, all" if more else "y", constants, **feeds)


def others():
    x, whole = floats(2, 3, 4), np.array([-7, -2, 3, 8])
    for op, axis, opset in product(("Softmax", "LogSoftmax"), (1, 2, -1), (11, 13)):
        yield case(f"y = {op} <axis = {axis}> (x)", opset, x=x)
    yield case("y = Softmax (x)", 11, x=x)
    yield case("y = Softmax (x)", 13, x=x)
    yield case("y = Softmax (x)", 11, domains=', "org.example": 13', x=x)
    yield case("y = LogSoftmax (x)", x=100 * x)
    yield case("y = Softplus (x)", x=100 * x)
    edges = np.float32([-np.inf, np.inf, 0, -3e38])
    yield case("y = Equal (x, least)", constants={"least": edges[0]}, x=edges)
    yield case("y = Mish (x)", 18, x=100 * x)
    for it in (x, np.abs(x), 0 * x):
        outputs = "y, float scale, uint8 zero"
        yield case("y, scale, zero = DynamicQuantizeLinear (x)", 11, outputs, x=it)
    yield case("y = ReduceLogSumExp <axes = [1]> (x)", x=100 * x)
    for op, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4)):
        weights = {"w": floats(1, 2 * gates, 4), "r": floats(1, 2 * gates, 2)}
        leaky = ", ".join(['"LeakyRelu"', '"Tanh"', '"Tanh"'][: max(gates - 1, 1)])
        settings = ["", ", clip = 0.3", f", activations = [{leaky}], activation_alpha = [0.5]"]
        for it in settings + [", input_forget = 1"] * (op == "LSTM"):
            yield case(f"y = {op} <hidden_size = 2{it}> (x, w, r)", 13, "y", weights, x=x)
    for nodes in ("y = Div (x, d)", "y = Mod (x, d)", "y = Mod <fmod = 1> (x, d)"):
        yield case(nodes, constants={"d": np.array([2, -3, -2, 3])}, x=whole)
    for to in (6, 7, 9):
        yield case(f"y = Cast <to = {to}> (x)", x=3 * x)
    yield case("y = Gather <axis = 2> (x, at)", x=x, at=np.array([-1, 0, -4]))
    for mode, pads in product(("constant", "edge", "reflect", "wrap"), ((1, 2), (-1, 1))):
        constants = {"p": np.array([0, 0, pads[0], 0, 1, pads[1]])}
        yield case(f'y = Pad <mode = "{mode}"> (x, p) # by {pads}\n', 19, "y", constants, x=x)
    statistics = {name: np.abs(floats(3)) for name in "sbmv"}
    training = "y, a, c = BatchNormalization <training_mode = 1> (x, s, b, m, v)"
    yield case(training, 15, "y", statistics, x=x)
    yield case(
        "y = Dropout <seed = 1> (x, ratio, yes)",
        constants={"ratio": np.float32(0.5), "yes": True},
        x=x,
    )
    yield case("y = RandomNormalLike <seed = 1.0> (x)", x=x)


def further_cases():
    for kind in (convolutions, pools, resizes, loops, others):
        yield from kind()
