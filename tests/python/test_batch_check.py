"""Which models may be batched and padded, as `pillion check` and every load decide it."""

import re

import numpy as np
import onnx
import pytest
from harness import FIXTURES, assert_fails, pillion, save, succeeded
from make_models import build
from test_row_proof import MASKED

CONSTANTS = {
    "odd": np.ones((37, 1), np.float32),
    "one": [1],
    "first": np.int64(0),
    "thousand": np.float32(1000),
    "slight": np.float32(1e-5),
    "nothing": np.float32(0),
    "every": np.ones(4, bool),
    "one_huge": np.array([0, 0, 0, 1e12], np.float32),
}
ROWS = "(float[N,4] x) => (float[N,4] y)"
ACROSS = "t = Transpose(x)  m = ReduceMean<axes=[1]>(t)  mean = Transpose(m)"
# The proof has no rule for Compress, which here changes nothing.
UNPROVEN = "(float[N,4] given) => (float[N,4] y) { x = Compress<axis=1>(given, every)"
LAGGED = """(float[N, 1] x) => (float[N, 1] y) {
  p = Constant<value = int64[4] {7, 0, 0, 0}>()  s = Constant<value = int64[1] {0}>()
  e = Constant<value = int64[1] {-7}>()  a = Pad(x, p)  b = Slice(a, s, e, s)  y = Sub(x, b) }"""
FOLDED = """(float[1, T, 1] x) => (float[1, T, 1] y) {
  fold = Constant<value = int64[3] {-1, 16, 1}>()  back = Constant<value = int64[3] {1, -1, 1}>()
  w = Reshape(x, fold)  s = Softmax<axis = 1>(w)  y = Reshape(s, back) }"""

# With the user's word in place of the proof, the probe must find these by itself.
PROBED = {
    "centred": f"{ACROSS}  y = Sub(x, mean)",
    "slightly mixed": f"{ACROSS}  s = Mul(mean, slight)  y = Add(x, s)",
    "mixed only by NaN": f"{ACROSS}  s = Mul(mean, nothing)  y = Add(x, s)",
    "mixed beside a huge value": f"{ACROSS}  s = Add(x, mean)  y = Add(s, one_huge)",
    "divided by the batch size": "s = Shape<end=1>(x)  n = Cast<to=1>(s)  y = Div(x, n)",
}
UNBATCHED = {
    "centred": (f"{ROWS} {{ {ACROSS}  y = Sub(x, mean) }}", "ReduceMean works across the rows"),
    "mixed with a far row": (LAGGED, "Pad works across the rows"),
    "divided by the batch size": (
        f"{ROWS} {{ s = Shape<end=1>(x)  n = Cast<to=1>(s)  y = Div(x, n) }}",
        "depends on the number of rows",
    ),
    "mixed only by values that the probe lacks": (
        f"{ROWS} {{ m = ReduceMax(x)  c = Max(m, thousand)  y = Div(x, c) }}",
        "ReduceMax works across the rows",
    ),
    "with no rule": (f"{UNPROVEN}  y = Neg(x) }}", "no rule for the operator Compress"),
    "softmax over rows": (f"{ROWS} {{ r = Relu(x)  y = Softmax<axis=0>(r) }}", "Softmax works"),
    "running sum": (f"{ROWS} {{ y = CumSum(x, first) }}", "CumSum works"),
    "random": (f"{ROWS} {{ y = RandomUniformLike(x) }}", "random"),
    "constant answer": (
        "(float[N,4] x) => (bool[N,4] y) { y = Greater(x, thousand) }",
        "cannot tell",
    ),
    "rows in one axis with others": (
        "(float[N,4] x) => (float[1,A] y) { y = Flatten<axis=0>(x) }",
        "no batch axis",
    ),
    "no rows in the answer": (
        "(float[N,L] x) => (int64[1] y) { y = Shape<start=2>(x) }",
        "no output has",
    ),
    "rows by rows": (
        "(float[N,4] x) => (float[N,N] y) { t = Transpose(x)  y = MatMul(x, t) }",
        "MatMul works across the rows",
    ),
    "fixed batch": ("(float[2,4] x) => (float[2,4] y) { y = Relu(x) }", "free batch axis"),
    "an answer of one row": ("(float[N,4] x) => (float[1,4] y) { y = Relu(x) }", "free batch axis"),
    "one row, centred": (
        f"(float[1,4] x) => (float[1,4] y) {{ {ACROSS}  y = Add(x, mean) }}",
        "dynamic_shapes",
    ),
    "only a scalar": ("(float k) => (float y) { y = Neg(k) }", "scalar"),
    "mixed in one branch": (
        """(float[N,4] x, bool k) => (float[N,4] y) { y = If(k) <
            then_branch = a () => (float[N,4] b) { b = Neg(x) },
            else_branch = c () => (float[N,4] d) { d = Softmax<axis=0>(x) }> }""",
        "Softmax works",
    ),
    "no probe size fits": (
        "(float[N,L] x) => (float[N,1] y) { y = MatMul(x, odd) }",
        "cannot tell",
    ),
}
MEAN = "(float[N,L] x) => (float[N,1] y) { y = ReduceMean<axes=[1]>(x) }"
LARGEST = "(float[N,L] x) => (float[N,1] y) { y = ReduceMax<axes=[1]>(x) }"
# Padding changes it only from the 17th place on.
LATE_MEAN = """(float[N,L] x) => (float[N,L] y) {
    from = Constant<value_ints = [16]>()  to = Constant<value_ints = [99]>()
    zeros = Mul(x, nothing)  ones = Exp(zeros)  late = Slice(ones, from, to, one)
    count = ReduceSum(late, one)  y = Add(x, count)
}"""
OUTER = """(float[N,L] x) => (float[N,L,L] y) {
    column = Unsqueeze(x, two)  row = Unsqueeze(x, one)  y = Mul(column, row)
}"""


def check(tmp_path, text, *flags):
    path = save(tmp_path / "model.onnx", text, two=[2], **CONSTANTS)
    return pillion("check", path, *flags)


def pad(extra=""):
    return "--pad", f"{{ axis = 1, buckets = [16, 32]{extra} }}"


@pytest.mark.parametrize("name", UNBATCHED)
def test_a_model_whose_rows_may_affect_each_other_is_not_batched(tmp_path, name):
    text, reason = UNBATCHED[name]
    report = succeeded(check(tmp_path, text))
    assert "not batched: " in report and reason in report and "batches of" not in report


@pytest.mark.parametrize("name", PROBED)
def test_the_probe_stands_behind_the_users_word_and_gives_the_size_of_a_difference(tmp_path, name):
    report = succeeded(check(tmp_path, f"{UNPROVEN}  {PROBED[name]} }}", "--batch", "true"))
    assert re.search(r'not batched: output "y" changes .*, by (\d|NaN)', report), report


def test_the_users_word_stands_in_for_a_missing_proof_but_not_against_the_graph(tmp_path):
    assert "batches of" in succeeded(
        check(tmp_path, f"{UNPROVEN}  y = Neg(x) }}", "--batch", "true")
    )
    for text in [LAGGED, FOLDED]:
        assert "batches of" not in succeeded(check(tmp_path, text, "--batch", "true"))


def test_a_request_is_split_and_an_axis_freed_only_with_a_proof(client, tmp_path):
    lagged = client.load(save(tmp_path / "lagged.onnx", LAGGED))
    assert lagged.infer({"x": np.ones((40, 1), np.float32)})["y"].sum() == 7
    folded = client.load(save(tmp_path / "folded.onnx", FOLDED))
    y = folded.infer({"x": np.zeros((1, 64, 1), np.float32)})["y"]
    np.testing.assert_array_equal(y, np.full((1, 64, 1), 1 / 16, np.float32), strict=True)


def test_a_request_that_breaks_what_the_proof_assumes_runs_alone(client, tmp_path):
    model = client.load(save(tmp_path / "masked.onnx", MASKED), max_batch=2)
    x = np.ones((4, 3), np.float32)
    assert model.infer({"x": x, "mask": x}).stats.batch_size == 2
    assert model.infer({"x": x, "mask": np.ones((4, 5), np.float32)}).stats.batch_size == 4


FIXED = "(float[4,2] x) => (float[4,2] y) {{ {} }}"
KEPT_APART = "to = Constant<value_ints = [4, -1]>()  a = Reshape(x, to)  y = Neg(a)"
NO_RULE = "every = Constant<value = bool[2] {1, 1}>()  a = Compress<axis=1>(x, every)"
LARGEST_ROW = "m = ReduceMax<axes=[0]>({0})  n = Neg(m)  y = Min({0}, n)"


@pytest.mark.parametrize(
    ("body", "config", "settings", "is_shared"),
    [
        (KEPT_APART, "", "", True),
        (KEPT_APART, "dynamic_batching {}", "batch = false", False),
        (LARGEST_ROW.format("x"), "dynamic_batching {}", "", False),
        (f"{NO_RULE}  y = Neg(a)", "", "", False),
        (f"{NO_RULE}  y = Neg(a)", "dynamic_batching {}", "", True),
        (f"{NO_RULE}  {LARGEST_ROW.format('a')}", "dynamic_batching {}", "", False),
    ],
)
def test_a_fixed_batch_is_filled_with_others_rows_only_if_it_passes(
    start, tmp_path, body, config, settings, is_shared
):
    (tmp_path / "models/m/1").mkdir(parents=True)
    save(tmp_path / "models/m/1/model.onnx", FIXED.format(body))
    (tmp_path / "models/m/config.pbtxt").write_text(
        f'backend: "onnxruntime" max_batch_size: 4 {config}'
    )
    (tmp_path / "pillion.toml").write_text(f"[models.m]\nmax_wait = '60s'\n{settings}")
    daemon = start(tmp_path / "models")
    rows = [np.full((2, 2), value, np.float32) for value in (1, 5)]
    for x, (outputs, stats) in zip(
        rows, daemon.infer_at_once("m", [{"x": x} for x in rows]), strict=True
    ):
        np.testing.assert_array_equal(outputs["y"], -x, strict=True)
        assert stats["batch_size"] == (4 if is_shared else 2)


@pytest.mark.parametrize(
    "text",
    [
        f"{ROWS} {{ y = Softmax<axis=1>(x) }}",
        f"{ROWS} {{ y = Log(x) }}",
        "(float[1,4] x) => (float[1,4] y) { y = Relu(x) }",
        """(float[1,L,2] x) => (float[1,M] y) {
            target = Constant<value_ints = [1, -1]>()  y = Reshape(x, target)
        }""",
        f"{ROWS} {{ t = Transpose(x)  s = Softmax<axis=0>(t)  y = Transpose(s) }}",
        "(uint8[N,H,W] x) => (float16[N,H,W] y) { y = Cast<to=10>(x) }",
        "(float[N,4] x) => (int64[N] y) { y = ArgMax<axis=1, keepdims=0>(x) }",
    ],
)
def test_a_model_that_works_row_by_row_is_batched(tmp_path, text):
    assert "in batches of up to 32 rows" in succeeded(check(tmp_path, text))


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (MEAN, "padding changes output"),
        (LARGEST, "another `fill`"),
        ("(int32[N,L] x) => (int32[N,1] y) { y = ReduceMax<axes=[1]>(x) }", "another `fill`"),
        (LATE_MEAN, "in the bucket 32"),
        ("(float[N,L] x) => (float[N,M] y) { y = Concat<axis=1>(x, x) }", "padding changes"),
    ],
)
def test_padding_that_changes_an_answer_is_not_applied(tmp_path, text, reason):
    report = succeeded(check(tmp_path, text, *pad()))
    assert "not padded: " in report and reason in report and "batches of" in report


def test_a_model_that_must_be_opened_by_its_path_keeps_its_fixed_axis(tmp_path):
    model = build("(float[1,4] x) => (float[1,4] y) { y = Add(x, k) }")
    value = onnx.numpy_helper.from_array(np.ones(4, np.float32), "k")
    model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["k"], value=value))
    path = tmp_path / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, size_threshold=0, convert_attribute=True)
    report = succeeded(pillion("check", path))
    assert "cannot be freed" in report and "external files" in report and "batches of" not in report


def test_padding_with_a_fill_and_with_two_axes_to_trim(daemon, tmp_path):
    rows = [np.array([[-3, -2]], np.float32), np.array([[-9, -8, -7]], np.float32)]
    cases = [
        (LARGEST, ", fill = -inf", lambda x: x.max(keepdims=True)),
        (OUTER, "", lambda x: (x.T * x)[None]),
    ]
    for text, fill, expect in cases:
        path = save(tmp_path / "model.onnx", text, one=[1], two=[2])
        assert "not " not in daemon.load(path, "--max-batch", 2, "--max-wait", "60s", *pad(fill))
        answers = daemon.infer_at_once("model", [{"x": x} for x in rows])
        for x, (outputs, stats) in zip(rows, answers, strict=True):
            np.testing.assert_array_equal(outputs["y"], expect(x), strict=True)
            assert stats["batch_size"] == 2


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ("{ axis = 2, buckets = [8] }", "axis 2 is free in no input"),
        ("{ axis = 0, buckets = [8] }", "from 1 to 31"),
        ("{ axis = 1, buckets = [] }", "1 to 256 buckets"),
        ("{ axis = 1, buckets = [8], fill = 0.5 }", "cannot hold 0.5"),
        ("{ axis = 1, buckets = [8], fill = { ids = 100 } }", "indices below 100"),
        ("{ axis = 1, buckets = [8], fill = { id = 1 } }", 'no input "id"'),
    ],
)
def test_padding_that_cannot_apply_fails_the_load(setting, reason):
    assert_fails(pillion("check", FIXTURES / "lookup.onnx", "--pad", setting), reason)
