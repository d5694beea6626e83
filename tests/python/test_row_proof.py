"""The proof that rows are kept apart, against running each row alone."""

import collections
import itertools
import os
import random
import subprocess
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from harness import FIXTURES, ROOT, pillion, succeeded
from onnx import helper
from onnx.backend.test.case.node import collect_testcases
from random_graphs import Graph
from test_operators import as_array

PROVER = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"), "debug/examples/prove_rows")
EXPORTS = ROOT / ".cache/exports"
GRAPHS = int(os.environ.get("PILLION_RANDOM_GRAPHS", 1500))


def verdicts_on_files(paths):
    names = "".join(f"{path}\n" for path in paths)
    done = subprocess.run([PROVER], input=names, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def verdicts(folder, models):
    paths = [folder / f"{at}.onnx" for at in range(len(models))]
    for model, path in zip(models, paths, strict=True):
        onnx.save(model, path)
    return verdicts_on_files(paths)


def batch_axes(verdict):
    """Those of the inputs and then of the outputs, with None for one that has no rows."""
    return [None if it == "-" else int(it) for it in verdict.partition(" along ")[2].split()]


def rows_are_kept_apart(model, feeds, axes=()):
    """None if ONNX Runtime cannot run the batch. An axis that is not given is the first."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    axes = itertools.chain(axes, itertools.repeat(0))
    of_input = dict(zip(feeds, axes, strict=False))
    counts = {feeds[name].shape[axis] for name, axis in of_input.items() if axis is not None}
    if len(counts) > 1:
        return None
    (rows,) = counts
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        together = session.run(None, feeds)
    except Exception:
        return None
    # The proof takes no computed length to be 0.
    if any(output.size == 0 for output in together):
        return None

    def row(array, axis, at):
        return array if axis is None else array.take([at], axis)

    try:
        alone = [
            session.run(None, {k: row(v, of_input[k], at) for k, v in feeds.items()})
            for at in range(rows)
        ]
    except Exception:
        return False
    for output, axis, *pieces in zip(together, axes, *alone, strict=False):
        if axis is not None and output.shape[axis : axis + 1] != (rows,):
            return False
        tolerance = 1e-2 if output.dtype == np.float16 else 1e-4
        for at, piece in enumerate(pieces):
            own = row(output, axis, at).astype(float)
            if own.shape != piece.shape or not np.allclose(
                own, piece.astype(float), tolerance, tolerance, True
            ):
                return False
    return True


def test_no_random_graph_that_mixes_its_rows_is_proven_and_most_others_are(tmp_path):
    draw, numbers, cases = random.Random(1), np.random.default_rng(1), []
    for _ in range(GRAPHS):
        # Equal lengths let a step take one axis for another.
        lengths = draw.choice([2, 3, 4]), draw.choice([2, 3, 4])
        graph = Graph(draw, *lengths)
        for _ in range(draw.randrange(2, 9)):
            graph.grow()
        cases.append((graph, graph.model(), lengths))

    proven = missed = refused = 0
    kinds = collections.Counter()
    found = verdicts(tmp_path, [model for _, model, _ in cases])
    for at, ((graph, model, lengths), verdict) in enumerate(zip(cases, found, strict=True)):
        samples = [graph.feeds(numbers, *it) for it in [lengths, (9, 1), (1, 9), (6, 5)]]
        if verdict.startswith("proven"):
            axes = batch_axes(verdict)
            truths = [rows_are_kept_apart(model, feeds, axes) for feeds in samples]
            assert False not in truths, f"{verdict}\n{onnx.printer.to_text(model)}"
            proven += True in truths
            kinds.update({*axes} if True in truths else ())
        elif at % 4 == 0:
            ways = [[*graph.meant_axes(), axis] for axis in range(len(graph.values[-1][1]))]
            truths = [[rows_are_kept_apart(model, it, way) for it in samples] for way in ways]
            missed += 4 * any(map(all, truths))
            refused += 4 * all(False in it for it in truths)
    print(f"{proven} proven ({kinds}), about {missed} missed and {refused} rightly refused")
    assert proven > GRAPHS / 5 and refused > GRAPHS / 10 and missed < proven / 4
    assert all(kinds[axis] > GRAPHS / 20 for axis in [0, 1, 2, None])


def with_rows(case, feeds, batched, axis, output):
    """The case with its rows on that axis of those inputs, and the other inputs as weights."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    graph, nodes, new_feeds = model.graph, list(case.model.graph.node), {}
    del graph.input[:], graph.output[:], graph.node[:], graph.value_info[:]
    for name, array in feeds.items():
        if name not in batched:
            graph.initializer.append(onnx.numpy_helper.from_array(array, name))
            continue
        rows = np.ascontiguousarray(np.swapaxes(array, 0, axis))
        # Most cases have one or two rows, so those are repeated, and floats changed.
        others = rows[::-1] * 0.7 if array.dtype.kind == "f" else rows[::-1]
        new_feeds[f"{name}_rows"] = [rows, np.concatenate([others.astype(array.dtype), rows])]
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        graph.input.append(
            helper.make_tensor_value_info(f"{name}_rows", kind, ["N", *rows.shape[1:]])
        )
        graph.node.append(swap(f"{name}_rows", name, array.ndim, axis))
    graph.node.extend(nodes)
    graph.output.add(name=output)
    return model, [{name: both[at] for name, both in new_feeds.items()} for at in range(2)]


def swap(source, result, rank, axis):
    order = list(range(rank))
    order[0], order[axis] = axis, 0
    return helper.make_node("Transpose", [source], [result], perm=order)


def variants(case):
    graph, (inputs, outputs) = case.model.graph, case.data_sets[0]
    feeds = {port.name: as_array(value) for port, value in zip(graph.input, inputs, strict=False)}
    arrays = [*feeds.values(), *map(as_array, outputs)]
    if not feeds or any(
        it is None or it.dtype.kind in "OU" or not 0 < it.size < 1e5 for it in arrays
    ):
        return
    first = next(iter(feeds.values()))
    for axis, rows in enumerate(first.shape):
        alike = [name for name, array in feeds.items() if array.shape[axis : axis + 1] == (rows,)]
        for batched in sorted({tuple(alike[:count]) for count in (1, 2, len(alike))}):
            for port in graph.output:
                yield with_rows(case, feeds, batched, axis, port.name)


def test_no_operator_case_that_mixes_its_rows_is_proven(tmp_path, request):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = sorted(collect_testcases(None), key=lambda case: case.name)
    if not request.config.getoption("--all-operators"):
        random.Random(1).shuffle(cases)
        first_of_each = {tuple(node.op_type for node in it.model.graph.node): it for it in cases}
        cases = [case for ops, case in first_of_each.items() if len(ops) < 20]
    tried = [(case.name, *variant) for case in cases for variant in variants(case)]
    found = verdicts(tmp_path, [model for _, model, _ in tried])
    operators, wrong = set(), []
    for (name, model, batches), verdict in zip(tried, found, strict=True):
        if verdict.startswith("proven"):
            truths = [rows_are_kept_apart(model, feeds, batch_axes(verdict)) for feeds in batches]
            wrong += [f"{name}: {onnx.printer.to_text(model.graph)[:600]}"] * (False in truths)
            operators |= {node.op_type for node in model.graph.node if True in truths}
    print(f"{len(operators)} operators are proven and right, in {len(tried)} variants")
    assert not wrong, "\n".join(wrong)
    assert len(operators) > 100


def text_model(text, opsets='"": 17, "com.microsoft": 1, "ai.onnx.ml": 1, "own": 1'):
    return onnx.parser.parse_model(f"<ir_version: 8, opset_import: [{opsets}]> g {text}")


ROWS = "(float[N,L,4] x) => (float[N,?,?] y)"
FUNCTION = """<domain: "own", opset_import: ["": 17]>
    Shares<over>(a) => (b) { b = Softmax<axis: int = @over>(a) }"""
ONES = "<float[4] w = {1, 2, 3, 4}>"
SCAN = """{{ zero = ReduceMean<axes=[1], keepdims=0>(x)
    last, y = Scan(zero, x) <num_scan_inputs=1, scan_input_axes=[1], scan_output_axes=[1], body =
        step (float[?,4] old, float[?,4] it) => (float[?,4] new, float[?,4] each) {{
            each = Add(old, it)  new = Softmax<axis={}>(each) }}> }}"""
MASKED = """(float[N,L] x, float[N,L] mask) => (float[N,L] y)
    <int64 zero = {0}, int64 one = {1}, int64[1] last = {1}> {
    shape = Shape(x)  n = Gather(shape, zero)  l = Gather(shape, one)  stride = Shape<start=1>(mask)
    rows = Range(zero, n, one)  places = Range(zero, l, one)  column = Unsqueeze(rows, last)
    starts = Mul(column, stride)  flat_places = Add(starts, places)
    all = Constant<value_ints = [-1]>()  flat = Reshape(mask, all)
    picked = Gather(flat, flat_places)  y = Mul(x, picked) }"""
COORDINATES = """(float[N,4] x) => (float[N,1] y)
    <int64 zero = {{0}}, int64 one = {{1}}, int64[2] axes = {{1, 2}}> {{
    shape = Shape(x)  n = Gather(shape, zero)  rows = Range(zero, n, one)
    own = Unsqueeze(rows, axes)
    best = ArgMin<axis=1>(x)  wide = Constant<value_ints = [2]>()  place = Unsqueeze(best, wide)
    points = Concat<axis=-1>({})  y = GatherND(x, points) }}"""
# As PyTorch writes `squeeze(-1)`. Which axis comes next depends on the branch.
SQUEEZED = """(float[N,4,L] x) => (float[] y) <int64[1] one = {{1}}, int64[1] zero = {{0}},
    int64[1] last = {{-1}}, float[1,1,4] w = {{1, 2, 3, 4}}, float[1,1,1] r = {{1}}> {{
    most = ReduceMax<axes=[2]>(x)  length = Shape<start=2>(x)  is_one = Equal(length, one)
    s = If(is_one) <
        then_branch = a () => (float[] b) {{ b = Identity(most) }},
        else_branch = c () => (float[] d) {{ d = Squeeze(most, last) }}>
    {} }}"""
ONE_STEP = "step = Unsqueeze(s, zero)  all, y = RNN<hidden_size=1>(step, w, r)"
TEXTS = {
    "unlike branches": (SQUEEZED.format("y = Softmax<axis=1>(s)"), "proven [] along 0 0"),
    "mixed after one branch": (
        SQUEEZED.format("y = Softmax<axis=-2>(s)"),
        "mixes Softmax",
    ),
    "rows that move with the branch": (SQUEEZED.format("y = Transpose(s)"), "unproven"),
    "a branch after which it fails": (SQUEEZED.format(ONE_STEP), "proven [] along 0 1"),
    "function": (f"{ROWS} {{ y = own.Shares<over=2>(x) }} {FUNCTION}", "proven []"),
    "function over the first axis": (
        f"{ROWS} {{ y = own.Shares<over=0>(x) }} {FUNCTION}",
        "proven [] along 1 1",
    ),
    "scan": (ROWS + SCAN.format(1), "proven []"),
    "scan over rows": (ROWS + SCAN.format(0), "mixes Softmax"),
    "contrib": (
        f"{ROWS} {ONES} {{ a = com.microsoft.BiasGelu(x, w)"
        "  y = com.microsoft.SkipLayerNormalization(a, x, w) }",
        "proven []",
    ),
    "contrib over the first axis": (
        f"{ROWS} {{ a = Transpose<perm=[1, 0, 2]>(x)"
        "  b = com.microsoft.MultiHeadAttention<num_heads=2>(a, a, a)"
        "  y = Transpose<perm=[1, 0, 2]>(b) }",
        "proven [] along 1 1",
    ),
    "attention over all rows": (
        "(float[N,3,4] x) => (float[?,?,4] y) { a = Transpose<perm=[1, 0, 2]>(x)"
        "  y = com.microsoft.MultiHeadAttention<num_heads=2>(a, a, a) }",
        "mixes com.microsoft.MultiHeadAttention",
    ),
    "attention": (
        f"{ROWS} {{ y = com.microsoft.MultiHeadAttention<num_heads=2>(x, x, x) }}",
        "proven []",
    ),
    "classic": (
        "(float[N,4] x) => (float[N,1] y) { y = ai.onnx.ml.LinearRegressor"
        "<coefficients=[1.0, 2.0, 3.0, 4.0], intercepts=[0.0]>(x) }",
        "proven []",
    ),
    "out of order": (f"{ROWS} {{ y = Relu(a)  a = Neg(x) }}", "proven []"),
    "lengths that must be equal": (MASKED, "proven [[(0, 1), (1, 1)]]"),
    "own coordinates": (COORDINATES.format("own, place"), "proven []"),
    "others' coordinates": (COORDINATES.format("place, own"), "mixes Concat"),
}


@pytest.mark.parametrize("name", TEXTS)
def test_functions_subgraphs_and_other_domains(tmp_path, name):
    model, expected = text_model(TEXTS[name][0]), TEXTS[name][1]
    (verdict,) = verdicts(tmp_path, [model])
    assert verdict.startswith(expected)
    numbers = np.random.default_rng(1)
    shapes = {
        it.name: [axis.dim_value or 4 for axis in it.type.tensor_type.shape.dim]
        for it in model.graph.input
    }
    feeds = {name: numbers.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    assert rows_are_kept_apart(model, feeds, batch_axes(verdict)) is expected.startswith("proven")
    assert rows_are_kept_apart(model, feeds) is (set(batch_axes(verdict)) == {0})


def test_the_trained_models_are_proven():
    paths = [FIXTURES / f"{name}.onnx" for name in ["minilm", "ocr_cls", "ocr_det", "ocr_rec"]]
    for verdict in verdicts_on_files(paths):
        assert verdict.startswith("proven []") and set(batch_axes(verdict)) == {0}


@pytest.mark.skipif(not EXPORTS.exists(), reason="needs PyTorch: `make test-exports`")
def test_what_exporters_write_is_batched():
    reports = {path.stem: succeeded(pillion("check", path)) for path in EXPORTS.glob("*.onnx")}
    assert {"magika", "yolo", "detr_script", "detr_dynamo"} <= set(reports)
    assert not {name: report for name, report in reports.items() if "batches of" not in report}
