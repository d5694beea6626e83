"""Models whose rows lie on other axes than the first, and inputs that have no rows."""

import json
import subprocess
import sys
import warnings

import numpy as np
import onnx
import pillion as package
import pytest
from harness import PATIENCE, PILLION, ROOT, assert_agree, direct, pillion, save, succeeded
from make_models import build

VAD = ROOT / ".cache/vad/silero_vad/data"
REWRITTEN = "whose convolutions take all rows at once"
UNTIL_FULL = {"max_wait": "60s"}
# As in a streaming recogniser: states on several axes, a count for each row and one for all.
STREAMING = """(float[N,T,3] x, float[2,N,3] h, float[2,3,N] c, int64[N] seen, int64 step) =>
    (float[T,N,3] y, float[2,N,3] h2, float[2,3,N] c2, int64[N] seen2, int64 step2) {
    most = ReduceMax<axes=[1], keepdims=0>(x)  turned = Transpose<perm=[0, 2, 1]>(c)
    sum = Add(h, turned)  h2 = Add(sum, most)  across = Transpose(most)  c2 = Mul(c, across)
    by = Cast<to=1>(step)  scaled = Mul(x, by)  y = Transpose<perm=[1, 0, 2]>(scaled)
    seen2 = Add(seen, step)  step2 = Add(step, step) }"""
TABLE = "(float[N,4] x, float[4,M] table) => (float[N,M] y) { y = MatMul(x, table) }"
FOUND = {
    "time first": (
        "(float[?,?,4] x) => (float[?,?,4] y) { y = Softmax<axis=0>(x) }",
        'its rows lie on axis 1 of "x", "y"',
    ),
    "one step": (
        "(float[1,B,4] x, float[1,B,4] h) => (float[1,B,4] y)"
        " { s = Concat<axis=0>(x, h)  y = ReduceMax<axes=[0]>(s) }",
        'its rows lie on axis 1 of "x", "h", "y"',
    ),
    "rows last": ("(float[N,4] x) => (float[A,B] y) { y = Transpose(x) }", 'axis 1 of "y"'),
    "a fixed input": (
        "(float[N,4] x, float[1,4] k) => (float[N,4] y) { y = Mul(x, k) }",
        'where they are equal in "k"',
    ),
    "a table": (TABLE, 'a request with over 64 KiB in "table" runs alone'),
    "a value that only the graph tells": (
        """(float[N,4] x, int64 rate) => (float[N,4] y) { is = Equal(rate, usual)
            factor = Cast<to=1>(is)  y = Mul(x, factor) }""",
        'where they are equal in "rate"',
    ),
    "a value that only a branch takes": (
        """(float[N,4] x, int64 rate) => (float[N,4] y) { is = Equal(rate, usual)  y = If(is) <
            then_branch = a () => (float[N,4] b) { b = Neg(x) },
            else_branch = c () => (float[N,4] d) { i = Mul(rate, usual)  j = Add(i, usual)
                e = Gather<axis=1>(x, j)  f = Unsqueeze(e, one)  d = Mul(x, f) }> }""",
        'where they are equal in "rate"',
    ),
}


def floats(random, *shape):
    return random.normal(size=shape).astype(np.float32)


def chunk(random, rows, steps=2, step=3):
    return {
        "x": floats(random, rows, steps, 3),
        "h": floats(random, 2, rows, 3),
        "c": floats(random, 2, 3, rows),
        "seen": random.integers(2**60, size=rows),
        "step": np.array(step),
    }


def batch_sizes(model, path, requests):
    """Sends them all at once, and checks each one's answer."""
    expected, pending = direct(path), [model.submit(feeds) for feeds in requests]
    results = [it.result() for it in pending]
    for feeds, result in zip(requests, results, strict=True):
        assert_agree(result, expected(feeds))
        assert all(np.array_equal(result[k], v) for k, v in expected(feeds).items() if "seen" in k)
    return [result.stats.batch_size for result in results]


@pytest.fixture
def random():
    return np.random.default_rng(1)


@pytest.fixture
def streaming(tmp_path):
    return save(tmp_path / "streaming.onnx", STREAMING)


@pytest.mark.parametrize("name", FOUND)
def test_the_check_finds_the_rows_and_says_where(tmp_path, name):
    text, note = FOUND[name]
    path = save(tmp_path / "model.onnx", text, usual=np.int64(16000), one=[1])
    report = succeeded(pillion("check", path))
    assert "batches of" in report and note in report and "not batched" not in report


def test_requests_share_a_batch_only_where_their_unbatched_inputs_are_equal(
    client, streaming, random
):
    model = client.load(streaming, max_batch=4, **UNTIL_FULL)
    rows_and_steps = [(1, 3), (2, 5), (2, 3), (1, 3 + 2**32), (2, 5), (3, 3 + 2**32), (1, 3)]
    requests = [chunk(random, rows, step=step) for rows, step in rows_and_steps]
    assert batch_sizes(model, streaming, requests) == [4] * 7


def test_a_request_is_split_and_joined_along_each_tensors_own_axis(client, streaming, random):
    model = client.load(streaming, max_batch=4, **UNTIL_FULL)
    assert batch_sizes(model, streaming, [chunk(random, rows) for rows in [10, 2]]) == [4, 4]
    assert batch_sizes(model, streaming, [chunk(random, 0)]) == [0]


def test_a_request_whose_inputs_differ_in_rows_runs_alone(client, streaming, random):
    model = client.load(streaming, max_batch=4, **UNTIL_FULL)
    assert batch_sizes(model, streaming, [{**chunk(random, 3), "h": floats(random, 2, 1, 3)}]) == [
        3
    ]


def test_padding_leaves_a_batch_axis_alone(client, streaming, random):
    pad = {"axis": 1, "buckets": [8], "fill": {"x": -1000}}
    model = client.load(streaming, max_batch=4, pad=pad, **UNTIL_FULL)
    requests = [chunk(random, rows, steps) for rows, steps in [(1, 2), (2, 7), (1, 5)]]
    assert batch_sizes(model, streaming, requests) == [4] * 3
    report = succeeded(pillion("check", streaming, "--pad", "{ axis = 2, buckets = [8] }"))
    assert "batches of" in report and "not padded: axis 2 is free only where it has" in report


def test_a_batch_that_fails_is_run_again_request_by_request(client, tmp_path, random):
    text = """(float[2,N,3] h, float[1,N,1] at) => (float[2,N,1] y) { size = Abs(at)
        some = Cast<to=7>(size)  i = Concat<axis=0>(some, some)
        y = GatherElements<axis=2>(h, i) }"""
    path = save(tmp_path / "model.onnx", text)
    model, h = client.load(path, max_batch=2, **UNTIL_FULL), floats(random, 2, 1, 3)
    good, bad = (model.submit({"h": h, "at": np.float32([[[at]]])}) for at in [2, 9])
    with pytest.raises(package.Error, match="GatherElements"):
        bad.result()
    assert good.result().stats.batch_reason == "retried"
    np.testing.assert_array_equal(good.result()["y"], h[:, :, 2:], strict=True)


def test_tables_are_compared_in_full_and_a_large_one_runs_alone(client, tmp_path, random):
    path = save(tmp_path / "table.onnx", TABLE)
    model, table = client.load(path, max_batch=2, **UNTIL_FULL), floats(random, 4, 4096)
    other = table.copy()
    other[-1, -1] += 1
    tables = [table, other, table, other, *[floats(random, 4, 4097)] * 2]
    requests = [{"x": floats(random, 1, 4), "table": it} for it in tables]
    assert batch_sizes(model, path, requests) == [2, 2, 2, 2, 1, 1]


def test_a_client_that_changes_its_unbatched_input_changes_nobodys_answer(client, tmp_path, random):
    path = save(tmp_path / "table.onnx", TABLE)
    model, table = client.load(path, max_batch=2, **UNTIL_FULL), floats(random, 4, 2)
    x, shared = floats(random, 1, 4), client.empty(table.shape, np.float32)
    shared[...] = table
    first = model.submit({"x": x, "table": shared})
    # This answer comes after the first request has been read.
    model.infer({"x": floats(random, 2, 4), "table": table + 1})
    shared[...] = 0
    second = model.infer({"x": x, "table": table})
    assert first.result().stats.batch_size == 2
    assert_agree(second, {"y": x @ table})


def test_a_lone_clients_quick_calls_keep_their_own_unbatched_values(client, tmp_path):
    text = "(float[N,1] x, float k) => (float[N,1] y) { y = Mul(x, k) }"
    model, x = client.load(save(tmp_path / "scale.onnx", text)), np.ones((1, 1), np.float32)
    for _ in range(50):
        pending = [model.submit({"x": x, "k": np.array(k // 2, np.float32)}) for k in range(8)]
        assert [it.result()["y"].item() for it in pending] == [k // 2 for k in range(8)]


def test_dozens_of_states_on_unnamed_axes(client, tmp_path, random):
    shapes = [[2, 3, 4][: at % 3] + [None] + [5] * (at % 2) for at in range(40)]
    declared = [",".join(str(it or "?") for it in shape) for shape in shapes]
    inputs, outputs = (
        ", ".join(f"float[{shape}] {kind}{at}" for at, shape in enumerate(declared))
        for kind in "st"
    )
    nodes = " ".join(f"t{at} = Add(s{at}, {'wide' if at % 2 else 'sum'})" for at in range(40))
    # Time comes before the rows, so the likeliest guess is wrong.
    text = f"""(float[?,?] x, {inputs}) => ({outputs}) {{
        sum = ReduceSum<keepdims=0>(x, zero)  wide = Unsqueeze(sum, one)  {nodes} }}"""
    path = save(tmp_path / "states.onnx", text, zero=[0], one=[1])
    model = client.load(path, max_batch=3, **UNTIL_FULL)
    requests = [
        {"x": floats(random, 6, rows)}
        | {f"s{at}": floats(random, *(it or rows for it in s)) for at, s in enumerate(shapes)}
        for rows in [1, 2]
    ]
    assert batch_sizes(model, path, requests) == [3, 3]


@pytest.mark.parametrize("opset", [11, 17])
def test_any_convolution_along_one_axis_gives_the_same_for_a_batch(client, tmp_path, random, opset):
    nodes, weights = [], {}
    for at in range(24):
        size, stride, dilation, group = random.integers(1, [5, 4, 3, 3])
        pads = f"pads={random.integers(3, size=2).tolist()}, dilations=[{dilation}]"
        pads = random.choice([pads, pads, 'auto_pad="SAME_UPPER"', 'auto_pad="VALID"'])
        shape = f", kernel_shape=[{size}]" * (at % 2)
        bias = f", b{at}" * (at % 3 > 0)
        nodes += [f"y{at} = Conv<strides=[{stride}], group={group}, {pads}{shape}>(x, w{at}{bias})"]
        weights |= {f"w{at}": floats(random, 6, 4 // group, size), f"b{at}": floats(random, 6)}
    outputs = ", ".join(f"float[N,6,?] y{at}" for at in range(len(nodes)))
    model = build(f"(float[N,4,L] x) => ({outputs}) {{ {' '.join(nodes)} }}", weights)
    model.opset_import[0].version = opset
    onnx.save(model, path := tmp_path / "model.onnx")
    model = client.load(path, max_batch=5, **UNTIL_FULL)
    assert REWRITTEN in succeeded(pillion("check", path))
    # The two graphs take turns at first.
    for length in [8, 8, 9, 9, 40, 40]:
        requests = [{"x": floats(random, rows, 4, length)} for rows in [2, 3]]
        assert batch_sizes(model, path, requests) == [5, 5]
    for option in ['optimization = "basic"', "deterministic = true"]:
        assert REWRITTEN not in succeeded(
            pillion("check", path, "--onnxruntime", f"{{ {option} }}")
        )


def test_a_request_that_runs_alone_gets_the_originals_very_answer(client, random):
    model, expected = (
        client.load(VAD / "silero_vad.onnx", threads=1),
        direct(VAD / "silero_vad.onnx"),
    )
    for feeds in [voice(random) for _ in range(4)]:
        assert_agree(model.infer(feeds), expected(feeds), tolerance=0)


def voice(random, rate=16000):
    length = {16000: 576, 8000: 288}[rate]
    state = floats(random, 2, 1, 128) / 4
    return {"input": floats(random, 1, length) / 8, "state": state, "sr": np.array(rate)}


@pytest.mark.parametrize(
    ("name", "rates"), [("silero_vad", [16000, 8000]), ("silero_vad_16k_op15", [16000])]
)
def test_silero_batches_as_it_is_published(client, random, name, rates):
    path = VAD / f"{name}.onnx"
    assert client.load(path).max_batch and not client.load(path).notes
    assert REWRITTEN in succeeded(pillion("check", path))
    model = client.load(path, name="waiting", max_batch=8, **UNTIL_FULL)
    requests = [voice(random, rate) for _ in range(8) for rate in rates]
    assert batch_sizes(model, path, requests) == [8] * len(requests)


def test_silero_over_a_whole_recording_is_not_batched():
    report = succeeded(pillion("check", VAD / "silero_vad_16k_sequence.onnx"))
    assert "not batched: " in report and "batches of" not in report


VOICES = f"""
import json, numpy as np, onnxruntime
from concurrent.futures import ThreadPoolExecutor
session = onnxruntime.InferenceSession({str(VAD / "silero_vad.onnx")!r})
def listen(seed):
    random, state, heard = np.random.default_rng(seed), np.zeros((2, 1, 128), np.float32), []
    for _ in range(30):
        chunk = random.normal(size=(1, 576)).astype(np.float32) / 8
        rate = np.array([16000] if seed % 2 else 16000)
        speech, state = session.run(None, {{"input": chunk, "state": state, "sr": rate}})
        heard.append(speech.item())
    return [*heard, *state.ravel().tolist()]
print(json.dumps(list(ThreadPoolExecutor(4).map(listen, range(4)))))
"""


def test_an_unchanged_program_shares_sileros_batches(daemon):
    settings = json.dumps({"max_batch": 4, **UNTIL_FULL})
    environment = {**daemon.environment, "PILLION_SESSION_SETTINGS": settings}
    run = {"capture_output": True, "text": True, "timeout": PATIENCE, "env": environment}
    alone, shared = (
        json.loads(succeeded(subprocess.run([*prefix, sys.executable, "-c", VOICES], **run)))
        for prefix in [[], [PILLION, "run"]]
    )
    np.testing.assert_allclose(shared, alone, 1e-4, 1e-4)
    assert [(it["requests"], it["batches"]) for it in daemon.models().values()] == [(120, 30)]


@pytest.mark.parametrize(
    ("nodes", "shape", "is_shared"),
    [
        ("y = Gather(x, n)", [1], False),
        ("c = Cast<to=1>(n)  y = Add(x, c)", [1], False),
        *(
            (
                """most = Equal(n, n)  y = If(most) <
                    then_branch = a () => (float[2] b) { b = Neg(x) },
                    else_branch = c () => (float[2] d) { d = Abs(x) }>""",
                shape,
                shape == [1],
            )
            for shape in [[1], [1, 1]]
        ),
    ],
)
def test_a_session_takes_a_scalar_that_is_given_an_axis(daemon, tmp_path, nodes, shape, is_shared):
    path = save(tmp_path / "m.onnx", f"(float[2] x, int64 n) => (float[] y) {{ {nodes} }}")
    feeds = {"x": np.float32([1, -2]), "n": np.ones(shape, np.int64)}
    session = package.InferenceSession(path, socket=daemon.socket)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        answers = [session.run(None, feeds)[0] for _ in range(20)]
    for answer in answers:
        np.testing.assert_array_equal(answer, direct(path)(feeds)["y"], strict=True)
    assert [f"{shape} for the scalar 'n'" in str(it.message) for it in said] == [True] * (
        not is_shared
    )
