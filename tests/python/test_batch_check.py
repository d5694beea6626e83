"""Which models may be batched and padded, as `pillion check` and every load decide it."""

import numpy as np
import onnx
import pytest
from harness import FIXTURES, assert_fails, pillion, save, succeeded
from make_models import build

CONSTANTS = {
    "odd": np.ones((37, 1), np.float32),
    "one": [1],
    "first": np.int64(0),
    "thousand": np.float32(1000),
    "slight": np.float32(1e-5),
    "nothing": np.float32(0),
}
ROWS = "(float[N,4] x) => (float[N,4] y)"
# The probe must find these by itself: the transpose hides the batch axis from the graph check.
ACROSS = "t = Transpose(x)  m = ReduceMean<axes=[1]>(t)  mean = Transpose(m)"

UNBATCHED = {
    "centred": (f"{ROWS} {{ {ACROSS}  y = Sub(x, mean) }}", "changes with the other rows"),
    "slightly mixed": (
        f"{ROWS} {{ {ACROSS}  s = Mul(mean, slight)  y = Add(x, s) }}",
        "changes with the other rows",
    ),
    "mixed only by NaN": (
        f"{ROWS} {{ {ACROSS}  s = Mul(mean, nothing)  y = Add(x, s) }}",
        "changes with the other rows",
    ),
    "divided by the batch size": (
        f"{ROWS} {{ s = Shape<end=1>(x)  n = Cast<to=1>(s)  y = Div(x, n) }}",
        "changes with the other rows",
    ),
    "mixed only by values that the probe lacks": (
        f"{ROWS} {{ m = ReduceMax(x)  c = Max(m, thousand)  y = Div(x, c) }}",
        "ReduceMax works across the first axis",
    ),
    "softmax over rows": (f"{ROWS} {{ r = Relu(x)  y = Softmax<axis=0>(r) }}", "Softmax works"),
    "running sum": (f"{ROWS} {{ y = CumSum(x, first) }}", "CumSum works"),
    "random": (f"{ROWS} {{ y = RandomUniformLike(x) }}", "random"),
    "constant answer": (
        "(float[N,4] x) => (bool[N,4] y) { y = Greater(x, thousand) }",
        "cannot tell",
    ),
    "rows last": ("(float[N,4] x) => (float[A,B] y) { y = Transpose(x) }", "no batch axis"),
    "rows by rows": (
        "(float[N,4] x) => (float[N,N] y) { t = Transpose(x)  y = MatMul(x, t) }",
        "for one row",
    ),
    "fixed batch": ("(float[2,4] x) => (float[2,4] y) { y = Relu(x) }", "free batch axis"),
    "one row in only one input": (
        "(float[N,4] x, float[1,4] k) => (float[N,4] y) { y = Mul(x, k) }",
        "free batch axis",
    ),
    "one row, centred": (
        f"(float[1,4] x) => (float[1,4] y) {{ {ACROSS}  y = Add(x, mean) }}",
        "dynamic_shapes",
    ),
    "scalar input": ("(float[N,4] x, float k) => (float[N,4] y) { y = Mul(x, k) }", "scalar"),
    "no probe size fits": (
        "(float[N,L] x) => (float[N,1] y) { y = MatMul(x, odd) }",
        "cannot tell",
    ),
}
MEAN = "(float[N,L] x) => (float[N,1] y) { y = ReduceMean<axes=[1]>(x) }"
LARGEST = "(float[N,L] x) => (float[N,1] y) { y = ReduceMax<axes=[1]>(x) }"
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
        ("(float[N,L] x) => (float[N,M] y) { y = Concat<axis=1>(x, x) }", "cannot be trimmed"),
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
