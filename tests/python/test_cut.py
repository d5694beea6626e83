"""Graphs that are cut into a body for the real MIGraphX's `ref` target, and a tail for the CPU."""

import numpy as np
import onnx
import pillion
import pytest
from harness import FIXTURES, MIGRAPHX_RUN, assert_agree, direct, save, succeeded
from harness import pillion as run
from make_models import DETECTOR, DETECTOR_WEIGHTS, MIX, build

random = np.random.default_rng(1)
TAIL = "its tail runs on the CPU"
# Each is batched up to the cut, and has its own kind of tail.
TAILS = {
    "a threshold that the body does not take": """
        (float[N,3] x, float least) => (int64[2,K] y, float[N,2] scores) {
            scores = MatMul(x, w)  above = Greater(scores, least)  y = NonZero(above) }""",
    "rows that are mixed before the tail": """
        (float[N,3] x) => (int64[1,K] y) {
            scores = MatMul(x, w)  best = ReduceMax<axes=[0], keepdims=0>(scores)
            above = Relu(best)  y = NonZero(above) }""",
    "an operator that MIGraphX lacks, and the input's shape": """
        (float[N,3] x) => (float[K,2] y, int64[2] size) {
            scores = MatMul(x, w)  first = ReduceMax<axes=[1], keepdims=0>(scores)
            keep = Cast<to=9>(first)  y = Compress<axis=0>(scores, keep)  size = Shape(x) }""",
    "a subgraph that reads the body": """
        (float[N,3] x) => (int64[2,K] y) {
            scores = MatMul(x, w)  yes = Constant<value = bool {1}>()
            y = If(yes) <then_branch = a () => (int64[2,K] found) { found = NonZero(scores) },
                         else_branch = b () => (int64[2,K] all) { all = NonZero(x) }> }""",
}


@pytest.fixture
def on_ref(start):
    with pillion.connect(start("--engine", "migraphx-ref", prefix=[MIGRAPHX_RUN]).socket) as client:
        yield client


def floats(*shape):
    return random.normal(size=shape).astype(np.float32)


def assert_batched_as_the_whole(client, path, requests):
    model = client.load(path, max_batch=len(requests), max_wait="60s", fallback=False)
    assert model.engine == "migraphx-ref" and any(TAIL in note for note in model.notes)
    for feeds, pending in [(it, model.submit(it)) for it in requests]:
        result, expected = pending.result(), direct(path)(feeds)
        assert (result.stats.batch_size, result.stats.fallback) == (len(requests), None)
        assert_agree(dict(result), expected)


@pytest.mark.parametrize("kind", ["free", "one row", "external weights"])
def test_a_detector_finds_what_onnx_runtime_does(on_ref, tmp_path, kind):
    text = DETECTOR.replace("[N,", "[1,") if kind == "one row" else DETECTOR
    model, path = build(text, DETECTOR_WEIGHTS), tmp_path / "detector.onnx"
    if kind == "external weights":
        onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=100)
    else:
        onnx.save(model, path)
    requests = [{"x": floats(1, 3, 32, 32)} for _ in range(3)]
    assert all(len(direct(path)(feeds)["found"]) for feeds in requests)
    assert_batched_as_the_whole(on_ref, path, requests)


@pytest.mark.parametrize("kind", TAILS)
def test_other_tails(on_ref, tmp_path, kind):
    path = save(tmp_path / "model.onnx", TAILS[kind], **MIX)
    more = {"least": np.array(0.1, np.float32)} if "least" in TAILS[kind] else {}
    assert_batched_as_the_whole(on_ref, path, [{"x": floats(1, 3), **more} for _ in range(2)])


def test_a_request_gets_the_outputs_of_either_half_that_it_asks_for(on_ref, tmp_path):
    path = save(tmp_path / "model.onnx", TAILS["a threshold that the body does not take"], **MIX)
    model = on_ref.load(path, max_batch=1, fallback=False)
    feeds = {"x": floats(3, 3), "least": np.array(0, np.float32)}
    expected = direct(path)(feeds)
    for names in (["scores"], ["y"], ["scores", "y"]):
        assert_agree(dict(model.infer(feeds, outputs=names)), {it: expected[it] for it in names})


def test_a_tail_that_fails_fails_its_own_request(on_ref, tmp_path):
    text = """(float[N,3] x, int64[1] at) => (int64[2,1] y) {
        scores = MatMul(x, w)  found = NonZero(scores)  y = Gather<axis=1>(found, at) }"""
    model = on_ref.load(save(tmp_path / "m.onnx", text, **MIX), max_batch=2, max_wait="60s")
    bad, good = (model.submit({"x": np.ones((1, 3), np.float32), "at": [at]}) for at in (9, 0))
    with pytest.raises(pillion.Error, match="out of data bounds"):
        bad.result()
    assert good.result()["y"].tolist() == [[0], [0]]


def test_check_shows_what_half_precision_costs(tmp_path):
    flags = "--engine", "migraphx-ref", "--cache-dir", tmp_path, "--precision", "fp16"
    shown = succeeded(run("check", FIXTURES / "detector.onnx", *flags, prefix=[MIGRAPHX_RUN]))
    assert TAIL in shown and "answers as ONNX Runtime does" in shown and "is within" in shown
