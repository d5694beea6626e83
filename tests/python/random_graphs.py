"""Seeded random graphs, whose rows are anywhere and may or may not be kept apart."""

import numpy as np
import onnx
from onnx import helper

LARGEST = 3000
FIRST, LAST = -(2**63), 2**63 - 1


class Graph:
    """Each value goes with an array of its shape in a sample run, so that most steps are valid."""

    def __init__(self, random, rows, length):
        self.random, self.nodes, self.weights = random, [], []
        self.lengths = {"N": rows, "L": length, "M": random.choice([2, 3, 4])}
        # By name, each input's type and declared shape.
        self.inputs, self.values = {}, []
        self.values.append(
            self.input(random.choice([["N", "L", 4], random.sample(["N", "L", 4], 3)]))
        )

    def input(self, declared, dtype=np.float32):
        name = f"x{len(self.inputs) or ''}"
        self.inputs[name] = np.dtype(dtype), declared
        return name, [self.lengths.get(axis, axis) for axis in declared]

    def meant_axes(self):
        return [shape.index("N") if "N" in shape else None for _, shape in self.inputs.values()]

    def feeds(self, numbers, rows, length):
        """An integer is one of those that mean something else to `Reshape`, or a length."""
        lengths, feeds = {**self.lengths, "N": rows, "L": length}, {}
        for name, (dtype, declared) in self.inputs.items():
            shape = [lengths.get(axis, axis) for axis in declared]
            values = (
                numbers.normal(size=shape) if dtype.kind == "f" else numbers.integers(-1, 5, shape)
            )
            feeds[name] = np.asarray(values, dtype)
        return feeds

    def constant(self, value, dtype=np.int64):
        name = f"k{len(self.weights)}"
        self.weights.append(onnx.numpy_helper.from_array(np.array(value, dtype), name))
        return name

    def weight(self, *shape):
        values = [self.random.uniform(-1, 1) for _ in range(int(np.prod(shape)))]
        return self.constant(np.reshape(values, shape), np.float32)

    def op(self, op, *inputs, **attributes):
        name = f"v{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], **attributes))
        return name

    def length(self, name, axis):
        return self.op("Shape", name, start=axis, end=axis + 1)

    def axis(self, shape):
        return self.random.randrange(len(shape))

    def grow(self):
        name, shape = self.random.choice(self.values[-2:])
        step = self.random.choice(STEPS)
        if (made := step(self, name, list(shape))) and 0 < np.prod(made[1]) <= LARGEST:
            self.values += [made] if 0 < len(made[1]) <= 5 else []

    def model(self):
        last = helper.make_node("Identity", [self.values[-1][0]], ["y"])
        has_names = self.random.random() < 0.7
        inputs = [
            helper.make_tensor_value_info(
                name,
                helper.np_dtype_to_tensor_dtype(dtype),
                [axis if has_names or axis not in self.lengths else None for axis in declared],
            )
            for name, (dtype, declared) in self.inputs.items()
        ]
        y = helper.make_tensor_value_info("y", 1, None)
        graph = helper.make_graph([*self.nodes, last], "g", inputs, [y], self.weights)
        return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def transpose(g, x, shape):
    order = g.random.sample(range(len(shape)), len(shape))
    return g.op("Transpose", x, perm=order), [shape[axis] for axis in order]


def merge(g, x, shape):
    at = g.axis(shape)
    if at + 1 < len(shape):
        lengths = [g.length(x, axis) for axis in range(len(shape))]
        both = g.random.choice([g.constant([-1]), g.op("Mul", *lengths[at : at + 2])])
        target = g.op("Concat", *lengths[:at], both, *lengths[at + 2 :], axis=0)
        return g.op("Reshape", x, target), [
            *shape[:at],
            shape[at] * shape[at + 1],
            *shape[at + 2 :],
        ]


def divide(g, x, shape):
    """By a number or by one of the input's lengths, which may or may not be where it came from."""
    at, source = g.axis(shape), g.random.randrange(4)
    size = [*g.values[0][1], 2][source]
    if shape[at] % size == 0:
        lengths = [g.length(x, axis) for axis in range(len(shape))]
        pair = [g.length("x", source) if source < 3 else g.constant([2]), g.constant([-1])]
        step = g.random.choice([1, -1])
        target = g.op("Concat", *lengths[:at], *pair[::step], *lengths[at + 1 :], axis=0)
        sizes = [size, shape[at] // size][::step]
        return g.op("Reshape", x, target), [*shape[:at], *sizes, *shape[at + 1 :]]


def reshape_as(g, x, shape):
    if alike := [it for it in g.values if np.prod(it[1]) == np.prod(shape)]:
        other, other_shape = g.random.choice(alike)
        return g.op("Reshape", x, g.op("Shape", other)), other_shape


def flatten(g, x, shape):
    at = g.random.randrange(len(shape) + 1)
    return g.op("Flatten", x, axis=at), [int(np.prod(shape[:at])), int(np.prod(shape[at:]))]


def unsqueeze(g, x, shape):
    at = g.axis(shape)
    return g.op("Unsqueeze", x, g.constant([at])), [*shape[:at], 1, *shape[at:]]


def combine(g, x, shape):
    other, other_shape = g.random.choice(g.values)
    if all(a == b or 1 in (a, b) for a, b in zip(shape[::-1], other_shape[::-1], strict=False)):
        op = g.random.choice(["Add", "Mul", "Max"])
        return g.op(op, x, other), np.broadcast_shapes(tuple(shape), tuple(other_shape))


def add_weight(g, x, shape):
    return g.op("Add", x, g.weight(*(g.random.choice([1, 1, it]) for it in shape))), shape


def add_state(g, x, shape):
    """A further input with rows, on an axis that may or may not be where `x` has them."""
    at = g.axis(shape)
    if shape[at] == g.lengths["N"]:
        order = g.random.sample(range(len(shape)), len(shape))
        declared = ["N" if axis == at else g.random.choice([1, int(shape[axis])]) for axis in order]
        state = g.op("Transpose", g.input(declared)[0], perm=np.argsort(order).tolist())
        return g.op("Add", x, state), shape


def scale(g, x, shape):
    return g.op("Mul", x, g.input(g.random.choice([[], [1], [int(shape[-1])]]))[0]), shape


def look_up(g, x, shape):
    table, (_, columns) = g.input([int(shape[-1]), "M"])
    return g.op("MatMul", x, table), [*shape[:-1], columns]


def reshape_as_told(g, x, shape):
    lengths = [g.length(x, axis) for axis in range(len(shape))]
    lengths[g.axis(shape)] = g.input([1], np.int64)[0]
    return g.op("Reshape", x, g.op("Concat", *lengths, axis=0)), shape


def add_length(g, x, shape):
    return g.op("Add", x, g.op("Cast", g.length(x, g.axis(shape)), to=1)), shape


def count(g, x, at):
    end = g.op("Squeeze", g.length(x, at))
    return g.op("Range", g.constant(0), end, g.constant(1))


def add_places(g, x, shape):
    at = g.axis(shape)
    places = g.op("Reshape", count(g, x, at), g.constant([-1] + [1] * (len(shape) - at - 1)))
    return g.op("Add", x, g.op("Cast", places, to=1)), shape


def gather_places(g, x, shape):
    at, shift = g.axis(shape), g.random.choice([0, 0, -1])
    return g.op("Gather", x, g.op("Add", count(g, x, at), g.constant(shift)), axis=at), shape


def gather_flat(g, x, shape):
    """As PyTorch writes `x[rows, places]`, and wrongly."""
    if len(shape) > 1:
        stride = g.random.choice([g.length(x, 1), g.length(x, 1), g.constant([1])])
        starts = g.op("Mul", g.op("Unsqueeze", count(g, x, 0), g.constant([1])), stride)
        places = g.op("Add", count(g, x, 1), g.constant(g.random.choice([0, 0, -1])))
        picked = g.op("Gather", g.op("Flatten", x, axis=2), g.op("Add", starts, places))
        return picked, [*shape[:2], int(np.prod(shape[2:]))]


def along(g, x, shape):
    at = g.axis(shape)
    if g.random.random() < 0.5:
        return g.op("CumSum", x, g.constant(at)), shape
    return g.op(g.random.choice(["Softmax", "LpNormalization"]), x, axis=at - len(shape)), shape


def reduce(g, x, shape):
    at, keeps = g.axis(shape), g.random.randrange(2)
    name = g.op("ReduceMean", x, axes=[at], keepdims=keeps)
    return name, [*shape[:at], *[1] * keeps, *shape[at + 1 :]]


def cut(g, x, shape):
    at = g.axis(shape)
    cuts = [(0, LAST, 1), (1, LAST, 1), (0, -1, 1), (-1, FIRST, -1), (0, 3, 1), (0, LAST, 2)]
    start, end, step = g.random.choice(cuts)
    name = g.op("Slice", x, *(g.constant([it]) for it in (start, end, at, step)))
    return name, [*shape[:at], len(range(shape[at])[start:end:step]), *shape[at + 1 :]]


def pad(g, x, shape):
    at, (before, after) = g.axis(shape), g.random.choice([(1, -1), (0, 0), (1, 1), (7, -7)])
    pads = np.zeros((2, len(shape)))
    pads[:, at] = before, after
    if shape[at] + after > 0:
        name = g.op("Pad", x, g.constant(pads.ravel()))
        return name, [*shape[:at], shape[at] + before + after, *shape[at + 1 :]]


def double(g, x, shape):
    at = g.axis(shape)
    repeats = [1 + (axis == at) for axis in range(len(shape))]
    joined = g.op("Concat", x, g.op("Tanh", x), axis=at)
    name = g.random.choice([joined, g.op("Tile", x, g.constant(repeats))])
    return name, list(np.multiply(shape, repeats))


def spread(g, x, shape):
    """Something that is the same for every row, and has a place for each."""
    at = g.axis(shape)
    lengths = g.op("Concat", g.length(x, at), g.constant([1] * (len(shape) - at)), axis=0)
    weight = g.weight(*[g.random.choice([1, 2]), *[1] * (len(shape) - at)])
    wide = g.op("Slice", g.op("Tile", weight, lengths), g.constant([0]), g.length(x, at))
    wide = g.random.choice([wide, g.op("Expand", g.weight(1), lengths)])
    return g.op("Mul", x, g.op("Squeeze", wide, g.constant([-1]))), shape


def multiply(g, x, shape):
    if len(shape) > 1 and g.random.random() < 0.5:
        order = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
        return g.op("MatMul", x, g.op("Transpose", x, perm=order)), [*shape[:-1], shape[-2]]
    return g.op("MatMul", x, g.weight(shape[-1], 2)), [*shape[:-1], 2]


def pool(g, x, shape):
    if len(shape) == 3:
        return g.op("MaxPool", x, kernel_shape=[3], pads=[1, 1]), shape


def squeeze_if_one(g, x, shape):
    at, own = g.axis(shape), f"q{len(g.nodes)}"
    nodes = {
        "then_branch": helper.make_node("Squeeze", [x, g.constant([at])], [own + "t"]),
        "else_branch": helper.make_node("Identity", [x], [own + "e"]),
    }
    name = branch(g, g.op("Equal", g.length(x, at), g.constant([1])), nodes)
    return name, [*shape[:at], *[shape[at]] * int(shape[at] != 1), *shape[at + 1 :]]


def branch(g, condition, nodes):
    branches = {
        key: helper.make_graph(
            [node], key, [], [helper.make_tensor_value_info(node.output[0], 1, None)]
        )
        for key, node in nodes.items()
    }
    return g.op("If", condition, **branches)


def in_a_subgraph(g, x, shape):
    at, kind = g.axis(shape), g.random.choice(["If", "Loop"])
    own = f"s{len(g.nodes)}"
    info = helper.make_tensor_value_info
    if kind == "If":
        nodes = {
            "then_branch": helper.make_node("Softmax", [x], [own + "t"], axis=at),
            "else_branch": helper.make_node("Tanh", [x], [own + "e"]),
        }
        is_told = g.random.random() < 0.5
        number = g.input([], np.int64)[0] if is_told else g.length(x, g.axis(shape))
        return branch(g, g.op("Greater", number, g.constant([2])), nodes), shape
    # The second iteration works on another axis than the first.
    swap = [1, 0, *range(2, len(shape))] if len(shape) > 1 else [0]
    order = g.random.choice([swap, list(range(len(shape)))])
    nodes = [
        helper.make_node("Identity", [own + "c"], [own + "c2"]),
        helper.make_node("Softmax", [own + "a"], [own + "b"], axis=at),
        helper.make_node("Transpose", [own + "b"], [own + "a2"], perm=order),
    ]
    inputs = [info(own + "i", 7, []), info(own + "c", 9, []), info(own + "a", 1, None)]
    body = helper.make_graph(
        nodes, own, inputs, [info(own + "c2", 9, []), info(own + "a2", 1, None)]
    )
    return g.op("Loop", g.constant(2), g.constant(True, bool), x, body=body), shape


STEPS = [
    *[transpose, merge, divide, reshape_as, combine] * 3,
    *[flatten, unsqueeze, add_weight, add_length, add_places, gather_places, gather_flat],
    *[along, along, reduce, cut, pad, double, spread, multiply, pool, in_a_subgraph],
    *[add_state, add_state, scale, look_up, reshape_as_told, in_a_subgraph, squeeze_if_one],
]
