"""`pad` over several axes, and outputs that are a fraction of them, on the CPU."""

import numpy as np
import pytest
from harness import FIXTURES, assert_agree, assert_fails, direct, pillion, save, succeeded

STRIDED = FIXTURES / "strided.onnx"
HEIGHT, WIDTH = "axis = 2, buckets = [8, 16]", "axis = 3, buckets = [16]"
BOTH = f"[{{ {HEIGHT} }}, {{ {WIDTH} }}]"
AXES = [{"axis": 2, "buckets": [8, 16]}, {"axis": 3, "buckets": [16]}]
PICTURE = "(float[N,2,H,W] x) =>"
POOL = "kernel_shape=[2, 2], strides=[2, 2]"
CONSTANTS = {
    "twice": np.float32([1, 1, 2, 2]),
    "huge": np.float32(1e6),
    "zero": [0],
    "three": [3],
}
PADDED = {
    "rounded down": f"(float[N,2,A,B] y) {{ y = MaxPool<{POOL}>(x) }}",
    "rounded up": f"(float[N,2,A,B] y) {{ y = MaxPool<{POOL}, ceil_mode=1>(x) }}",
    "enlarged": '(float[N,2,A,B] y) { y = Resize(x, "", twice) }',
    "swapped": "(float[N,W,H,2] y) { y = Transpose<perm=[0, 3, 2, 1]>(x) }",
    "several strides": f"""(float[N,2,A,B] y, float[N,2,C,D] z, float[N,2,1,1] most) {{
        y = MaxPool<{POOL}, ceil_mode=1>(x)  z = MaxPool<{POOL}>(y)  most = GlobalMaxPool(x) }}""",
}
UNPADDED = {
    "flattened": ("(float[N,A] y) { y = Flatten(x) }", "padding changes output"),
    "less a margin": (
        "(float[N,2,A,B] y) { y = MaxPool<kernel_shape=[3, 3]>(x) }",
        "cannot be trimmed back",
    ),
    "cropped": ("(float[N,2,H,A] y) { y = Slice(x, zero, three, three) }", "cannot be trimmed"),
    "blank": ("(float[N,2,H,W] y) { low = Sub(x, huge)  y = Relu(low) }", "never changed"),
}


def picture(random, height, width):
    return {"x": random.normal(size=(1, 2, height, width)).astype(np.float32)}


def model(tmp_path, text):
    return save(tmp_path / "model.onnx", f"{PICTURE} {text}", **CONSTANTS)


@pytest.mark.parametrize("name", PADDED)
def test_a_tall_picture_and_a_wide_one_share_a_batch(daemon, tmp_path, name):
    path, random = model(tmp_path, PADDED[name]), np.random.default_rng(1)
    pad = f"[{{ {HEIGHT}, fill = -inf }}, {{ {WIDTH} }}]"
    assert "not " not in daemon.load(path, "--max-batch", 3, "--max-wait", "60s", "--pad", pad)
    requests = [picture(random, *size) for size in [(15, 5), (9, 14), (10, 7)]]
    answers = daemon.infer_at_once("model", requests)
    for feeds, (outputs, stats) in zip(requests, answers, strict=True):
        assert_agree(outputs, direct(path)(feeds))
        assert stats["batch_size"] == 3


@pytest.mark.parametrize("name", UNPADDED)
def test_padding_that_might_change_an_answer_or_a_shape_is_not_applied(tmp_path, name):
    text, reason = UNPADDED[name]
    report = succeeded(pillion("check", model(tmp_path, text), "--pad", BOTH))
    assert reason in report.partition("not padded: ")[2], report


def test_an_output_that_also_follows_an_axis_with_no_buckets_is_not_trimmed(tmp_path):
    path = model(tmp_path, "(float[N,A] y) { t = Transpose<perm=[0, 2, 3, 1]>(x)  y = Flatten(t) }")
    assert "cannot be trimmed" in succeeded(pillion("check", path, "--pad", f"{{ {HEIGHT} }}"))


def test_a_model_that_takes_only_multiples_of_its_stride_is_padded_in_steps(daemon, tmp_path):
    path = model(tmp_path, "(float[N,8,A,B] y) { y = SpaceToDepth<blocksize=2>(x) }")
    report = daemon.load(path, "--max-batch", 2, "--max-wait", "60s", "--pad", BOTH)
    assert "axis 3 is padded from a length of 2, in steps of 2" in report
    random = np.random.default_rng(2)
    requests = [picture(random, 2, 14), picture(random, 8, 6)]
    answers = daemon.infer_at_once("model", requests)
    for feeds, (outputs, stats) in zip(requests, answers, strict=True):
        assert_agree(outputs, direct(path)(feeds))
        assert stats["batch_size"] == 2


def test_a_trained_detector_is_not_padded_as_its_edges_would_change():
    pad = "[{ axis = 2, buckets = [64] }, { axis = 3, buckets = [64] }]"
    report = succeeded(
        pillion("check", FIXTURES / "ocr_det.onnx", "--batch", "false", "--pad", pad)
    )
    assert "not padded: padding changes output" in report, report


def test_each_input_is_padded_along_the_axes_that_are_free_in_it(client, tmp_path):
    text = """(float[N,H,W] x, float[N,H,1] gain, float[N,1,1] bias) => (float[N,H,W] y) {
        scaled = Mul(x, gain)  y = Add(scaled, bias) }"""
    path, random = save(tmp_path / "model.onnx", text), np.random.default_rng(3)
    pad = [{"axis": 2, "buckets": [8]}, {"axis": 1, "buckets": [4]}]
    served = client.load(path, max_batch=2, max_wait="60s", pad=pad)
    requests = [
        {
            name: random.normal(size=(1, *shape)).astype(np.float32)
            for name, shape in [("x", (height, width)), ("gain", (height, 1)), ("bias", (1, 1))]
        }
        for height, width in [(4, 3), (2, 7)]
    ]
    for feeds, pending in [(feeds, served.submit(feeds)) for feeds in requests]:
        result = pending.result()
        assert_agree({"y": result["y"]}, direct(path)(feeds))
        assert result.stats.batch_size == 2


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ("[]", "1 to 4 axes"),
        ("[2, 3]", "a table such as"),
        ("'2, 3'", "a list with one for each axis"),
        (f"[{{ {HEIGHT} }}, {{ {HEIGHT} }}]", "axis 2 has two tables"),
        (f"[{{ {HEIGHT} }}, {{ axis = 3, bukets = [8] }}]", "did you mean `buckets`?"),
        (f"[{{ {HEIGHT} }}, {{ axis = 1, buckets = [8] }}]", "axis 1 is free in no input"),
        (f"[{{ {HEIGHT}, fill = 1 }}, {{ {WIDTH}, fill = 2 }}]", "one fill for all of its axes"),
        (f"[{{ {HEIGHT} }}, {{ axis = 3, buckets = {[*range(1, 130)]} }}]", "256 combinations"),
    ],
)
def test_a_list_that_cannot_apply_fails_the_load(setting, reason):
    assert_fails(pillion("check", STRIDED, "--pad", setting), reason)


def test_each_way_to_write_it_gives_the_same_axes(daemon):
    def axes_of(setting):
        daemon.load(STRIDED, "--pad", setting)
        return daemon.models()["strided"]["pad_axes"]

    assert axes_of(BOTH) == axes_of(f"[{{ {WIDTH} }}, {{ {HEIGHT} }}]") == AXES
    for setting in [f"{{ {HEIGHT} }}", f"[{{ {HEIGHT} }}]", "[2, [8, 16], 0]"]:
        assert axes_of(setting) == AXES[:1]
