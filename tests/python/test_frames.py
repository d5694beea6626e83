"""The setting `preprocess`, against NumPy in front of the plain model."""

import numpy as np
import onnx
import pillion
import pytest
from harness import FIXTURES, MIGRAPHX_RUN, assert_agree, assert_fails, direct, save, succeeded
from harness import pillion as run
from make_models import build

IMAGENET = {"mean": [123.675, 116.28, 103.53], "std": [58.395, 57.12, 57.375]}
PLANES = "(float[N,3,4,5] x) => (float[N,3,4,5] y) { y = Neg(x) }"
STEREO = """(float[N,3,4,5] other, float[N,3,4,5] x) => (float[N,3,4,5] y) <float[N,3,4,5] x> {
    y = Sub(x, other)
}"""
BRANCHES = """(float[N,3,4,5] x, bool flag) => (float[N,3,4,5] y) {
    y = If(flag) <
        then_branch = yes () => (float[N,3,4,5] negated) { negated = Neg(x) },
        else_branch = no () => (float[N,3,4,5] doubled) { doubled = Add(x, x) }
    >
}"""
# The body's `x` is its own.
LOOP = """(float[N,3,4,5] x) => (float[N,3,4,5] y) {
    twice = Constant<value = int64 {2}>()
    y = Loop(twice, "", x) <
        body = step (int64 i, bool go, float[N,3,4,5] x) => (bool on, float[N,3,4,5] sum) {
            on = Identity(go)
            sum = Add(x, x)
        }
    >
}"""


def frames(*shape, seed=1):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def by_numpy(x, mean=0, scale=1, std=1, swap_rb=False, layout="nchw", input=None):
    if swap_rb:
        x = np.concatenate([x[..., 2::-1], x[..., 3:]], axis=-1)
    x = (x.astype(np.float32) - np.float32(mean)) * np.float32(scale) / np.float32(std)
    return x.transpose(0, 3, 1, 2) if layout == "nchw" else x


@pytest.fixture(params=["onnxruntime", "migraphx-ref"])
def on_each_engine(request, start):
    prefix = [MIGRAPHX_RUN] if request.param == "migraphx-ref" else []
    with pillion.connect(start("--engine", request.param, prefix=prefix).socket) as client:
        yield client


def check(client, path, preprocess, x, dtype=np.float32, **others):
    model = client.load(path, preprocess=preprocess, max_batch=2, fallback=False)
    expected = direct(path)({**others, "x": by_numpy(x, **preprocess).astype(dtype)})
    assert_agree(dict(model.infer({**others, "x": x})), expected, 4 * np.finfo(dtype).eps)


def test_each_key(on_each_engine, tmp_path):
    for shape, channels, preprocess in [
        ("N,3,4,5", 3, {}),
        ("N,3,4,5", 3, {**IMAGENET, "swap_rb": True}),
        ("N,1,4,5", 1, {"mean": 127, "scale": np.float32(1 / 128)}),
        ("N,4,4,5", 4, {"mean": np.arange(4), "swap_rb": True}),
        ("N,C,4,5", 2, {"scale": (2, 3)}),
        ("N,4,5,3", 3, {**IMAGENET, "swap_rb": True, "layout": "nhwc"}),
        ("N,4,5,1", 1, {"std": 255, "layout": "nhwc"}),
    ]:
        text = f"(float[{shape}] x) => (float[{shape}] y) {{ y = Neg(x) }}"
        path = save(tmp_path / "m.onnx", text)
        check(on_each_engine, path, preprocess, frames(2, 4, 5, channels))


def test_each_kind_of_graph(on_each_engine, tmp_path):
    path, x, bgr = tmp_path / "m.onnx", frames(2, 4, 5, 3), {**IMAGENET, "swap_rb": True}
    for ir_version, opset in [(3, 7), (10, 22)]:
        model = build(PLANES)
        model.ir_version, model.opset_import[0].version = ir_version, opset
        onnx.save(model, path)
        check(on_each_engine, path, bgr, x)
    check(on_each_engine, save(path, PLANES.replace("float", "float16")), bgr, x, np.float16)
    other = np.ones((2, 3, 4, 5), np.float32)
    check(on_each_engine, save(path, STEREO), {**bgr, "input": "x"}, x, other=other)


def test_subgraphs_read_the_prepared_frame_unless_they_hide_its_name(client, tmp_path):
    path, x = tmp_path / "m.onnx", frames(1, 4, 5, 3)
    for flag in (True, False):
        check(client, save(path, BRANCHES), IMAGENET, x, flag=np.array(flag))
    check(client, save(path, LOOP), IMAGENET, x)


def test_channels_last_with_a_free_width(client, tmp_path):
    path = save(tmp_path / "m.onnx", PLANES.replace("3,4,5", "H,W,3"))
    check(client, path, {**IMAGENET, "layout": "nhwc"}, frames(1, 4, 5, 3))


def test_a_trained_classifier_batches_frames_from_several_processes(daemon):
    path, setting = FIXTURES / "ocr_cls.onnx", "{ mean = 127.5, std = 127.5, swap_rb = true }"
    loaded = daemon.load(path, "--preprocess", setting, "--max-batch", 3, "--max-wait", "60s")
    assert '"x" uint8 [-1, -1, -1, 3]' in loaded
    requests = [{"x": frames(1, 48, 192, 3, seed=seed) >> seed} for seed in range(3)]
    answers, plain = daemon.infer_at_once("ocr_cls", requests), direct(path)
    for feeds, (outputs, stats) in zip(requests, answers, strict=True):
        assert_agree(outputs, plain({"x": by_numpy(feeds["x"], 127.5, std=127.5, swap_rb=True)}))
        assert stats["batch_size"] == 3


def test_check_warns_of_fractions_and_still_sees_rows_that_mix(tmp_path):
    path = save(tmp_path / "m.onnx", PLANES.replace("Neg", "Softmax<axis=0>"))
    setting = "{ mean = 0.5, std = 0.25, swap_rb = true }"
    report = succeeded(run("check", path, "--preprocess", setting))
    assert "multiply both by 255" in report and "Softmax works across the rows" in report


def test_a_graph_that_cannot_be_rewritten_is_refused(tmp_path):
    def assert_refused(model, cause, **saving):
        onnx.save(model, tmp_path / "m.onnx", **saving)
        assert_fails(run("check", tmp_path / "m.onnx", "--preprocess", "{}"), "preprocess: ", cause)

    assert_refused(build(STEREO), "name one with `input`")
    assert_refused(build(PLANES.replace("3,4,5", "H,W,3")), "seems to have its channels last")
    assert_refused(build("(float[N,3,4,5] x) => (float[N,3,4,5] x) {}"), "also an output")
    assert_refused(build(PLANES.replace("y", "pillion_frame_floats")), "is reserved")
    old = build(PLANES)
    old.opset_import[0].version = 6
    assert_refused(old, "has opset 6")
    nested = build(PLANES.replace("y = Neg(x)", "k = Constant<value = float {2}>() y = Mul(x, k)"))
    nested.graph.node[0].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(np.float32(2)))
    external = {"save_as_external_data": True, "size_threshold": 0, "convert_attribute": True}
    assert_refused(nested, "keep tensors in external files", **external)
