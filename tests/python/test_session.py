"""`pillion.InferenceSession`, beside onnxruntime's."""

import contextlib
import multiprocessing
import os
import queue
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pillion
import pytest
from harness import FIXTURES, PATIENCE, eventually, save, sentence, succeeded

X = np.arange(6, dtype=np.float32).reshape(2, 3)
PAIR = {"a": X, "b": X + 1}
LABELS = "producer_name graph_name graph_description domain description version custom_metadata_map"


@pytest.fixture
def open_session(daemon, monkeypatch):
    monkeypatch.setenv("PILLION_SOCKET", str(daemon.socket))
    return lambda *given, **named: pillion.InferenceSession(*given, socket=daemon.socket, **named)


def scaling(path, factor):
    text = "(float[N,3] x) => (float[N,3] y) { y = Mul(x, factor) }"
    return save(path, text, factor=np.float32(factor))


def assert_scales(session, factor):
    np.testing.assert_array_equal(session.run(None, {"x": X})[0], X * factor)


def assert_same(actual, expected):
    assert type(actual) is list
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-5, 1e-5, strict=True)


def python(daemon, code, *arguments):
    command = [sys.executable, "-c", code, *arguments]
    options = {"capture_output": True, "text": True, "timeout": PATIENCE}
    return subprocess.run(command, env=daemon.environment, **options)


@pytest.mark.parametrize("name", ["pair", "types", "strings", "external", "minilm", "ocr_rec"])
def test_it_describes_a_model_as_onnxruntime_does(open_session, name):
    def describe(session):
        ports = [*session.get_inputs(), *session.get_outputs()]
        return (
            [(port.name, port.type, port.shape, str(port)) for port in ports],
            [getattr(session.get_modelmeta(), label) for label in LABELS.split()],
            session.get_providers(),
            session.get_provider_options(),
            session.get_overridable_initializers(),
            session.get_session_options().intra_op_num_threads,
        )

    path = FIXTURES / f"{name}.onnx"
    real = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    assert describe(open_session(path)) == describe(real)


def test_every_label_comes_through(open_session, tmp_path):
    model = onnx.load(FIXTURES / "double.onnx")
    model.producer_name, model.domain, model.doc_string, model.model_version = "p", "d", "é", 7
    model.graph.doc_string = "doubles"
    onnx.helper.set_model_props(model, {"location": "Oslo", "names": "a\nb"})
    onnx.save(model, tmp_path / "m.onnx")
    ours = open_session(tmp_path / "m.onnx").get_modelmeta()
    theirs = onnxruntime.InferenceSession(tmp_path / "m.onnx").get_modelmeta()
    assert all(getattr(ours, label) == getattr(theirs, label) for label in LABELS.split())


def test_outputs_come_in_the_order_asked(open_session):
    path = FIXTURES / "pair.onnx"
    ours, theirs = open_session(str(path)), onnxruntime.InferenceSession(path)
    for names in (None, [], ["mixed"], ["mixed", "sum"], ("sum", "mixed"), ["sum", "mixed", "sum"]):
        assert_same(ours.run(names, PAIR), theirs.run(names, PAIR))
    first, second = ours.run(output_names=["sum", "sum"], input_feed=PAIR, run_options=None)
    first += 1
    np.testing.assert_array_equal(first, second + 1)


def test_runs_that_repeat_read_new_values_and_give_arrays_of_their_own(open_session):
    path = FIXTURES / "pair.onnx"
    ours, theirs = open_session(path), onnxruntime.InferenceSession(path)
    random, kept = np.random.default_rng(3), []
    for rows in (2, 3, 2, 0, 400, 2):
        for names in (None, ["mixed"], ("mixed", "sum")):
            for _ in range(10):
                feeds = {name: random.random((rows, 3), np.float32) for name in "ba"}
                kept.append((ours.run(names, feeds), theirs.run(names, feeds)))
    for outputs, expected in kept:
        assert_same(outputs, expected)
        assert all(output.flags.writeable for output in outputs)


def test_they_read_their_inputs_where_the_daemon_sees_them(open_session, client):
    session = open_session(FIXTURES / "double.onnx")
    assert_scales(session, 2)
    assert sum(peer["regions"] for peer in client.status()["clients"]) == 0
    for _ in range(10):
        assert_scales(session, 2)
    assert sum(peer["regions"] for peer in client.status()["clients"]) == 1


@pytest.mark.parametrize(("axis", "may_run_twice"), [("found", False), ("N", True)])
def test_their_outputs_may_change_shape_whatever_the_model_declares(
    open_session, daemon, axis, may_run_twice
):
    session = open_session(onnx_bytes(f"(float[N] x) => (int64[1,{axis}] y) {{ y = NonZero(x) }}"))
    counts = [3] * 10 + [2] * 20 + [3, 0, 1]
    for count in counts:
        (found,) = session.run(None, {"x": (np.arange(3) < count).astype(np.float32)})
        assert found.tolist() == [list(range(count))]
    (model,) = daemon.models().values()
    assert may_run_twice or model["requests"] == len(counts)


def test_a_mistake_among_them_fails_alone(open_session):
    session = open_session(FIXTURES / "lookup.onnx")
    for _ in range(3):
        for row in range(20):
            assert session.run(None, {"ids": np.array([[row]])})[0][0, 0, 0] == 4 * row
        with pytest.raises(pillion.InvalidRequest, match="expected indices"):
            session.run(None, {"ids": np.array([[100]])})
        with pytest.raises(pillion.InvalidRequest, match="other"):
            session.run(None, {"ids": np.array([[1]]), "other": X})


def test_they_outlast_threads_forks_unloads_and_restarts(open_session, daemon, client, start):
    session = open_session(FIXTURES / "double.onnx")

    def work(first=0):
        for x in np.arange(first, first + 200, dtype=np.float32).reshape(-1, 1, 1):
            assert session.run(None, {"x": x})[0] == 2 * x

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(0, 4000, 1000)))
    child = multiprocessing.get_context("fork").Process(target=work, args=[500])
    child.start()
    work()
    child.join(PATIENCE)
    assert child.exitcode == 0
    client.unload(*daemon.models())
    work()
    daemon.stop()
    start()
    with contextlib.suppress(pillion.Unavailable):
        work()
    work()


def test_it_takes_lists_ort_values_and_text(open_session):
    ours = open_session((FIXTURES / "pair.onnx").read_bytes())
    feeds = {"a": X.tolist(), "b": onnxruntime.OrtValue.ortvalue_from_numpy(X + 1)}
    assert_same(ours.run(None, feeds), ours.run(None, PAIR))

    text = "(string[N] x) => (string[N] y) { y = Identity(x) }"
    echo = open_session(onnx_bytes(text))
    for words in (["naïve", ""], np.array(["naïve", ""]), np.array(["naïve", ""], object)):
        (output,) = echo.run(None, {"x": words})
        assert (output.dtype, output.tolist()) == (object, ["naïve", ""])


def onnx_bytes(text):
    header = '<ir_version: 8, opset_import: ["": 17]> graph '
    return onnx.parser.parse_model(header + text).SerializeToString()


def test_threads_get_their_own_answers_from_minilm(open_session):
    path = FIXTURES / "minilm.onnx"
    ours, theirs = open_session(path), onnxruntime.InferenceSession(path)
    feeds = [sentence(np.random.default_rng(seed), 8) for seed in range(8)]
    with ThreadPoolExecutor(8) as pool:
        for feed, outputs in zip(feeds, pool.map(ours.run, [None] * 8, feeds), strict=True):
            assert_same(outputs, theirs.run(None, feed))


def test_run_async_calls_back_with_outputs_or_an_error(open_session):
    session, calls = open_session(FIXTURES / "pair.onnx"), queue.Queue()
    session.run_async(["sum"], PAIR, lambda *given: calls.put(given), "mine")
    outputs, *rest = calls.get(timeout=PATIENCE)
    assert_same(outputs, [2 * X + 1])
    assert rest == ["mine", ""]
    session.run_async(["nothing"], PAIR, lambda *given: calls.put(given), None)
    assert "nothing" in calls.get(timeout=PATIENCE)[2]


def test_the_usual_options_and_subclasses_work(daemon):
    code = """
import sys, onnxruntime, pillion
class Mine(pillion.InferenceSession):
    def run(self, names, feeds, options=None):
        return super().run(names, feeds, options)[0].tolist()
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
options.add_session_config_entry("session.intra_op.allow_spinning", "0")
session = Mine(sys.argv[1], options, ["CPUExecutionProvider"], [{}], disabled_optimizers=[],
               settings={"max_batch": 5})
session.set_providers([("CPUExecutionProvider", {})])
session.disable_fallback()
assert session.get_session_options() is options and isinstance(session, pillion.InferenceSession)
print(session.get_providers(), session.run(None, {"x": [[1]]}, onnxruntime.RunOptions()))
"""
    result = python(daemon, code, FIXTURES / "double.onnx")
    assert (succeeded(result), result.stderr) == ("['CPUExecutionProvider'] [[2.0]]\n", "")
    assert [model["max_batch"] for model in daemon.models().values()] == [5]


def test_mistakes_name_their_cause(open_session, tmp_path, monkeypatch):
    session, stop = open_session(FIXTURES / "pair.onnx"), onnxruntime.RunOptions()
    stop.terminate = True
    for kind, words, mistake in [
        (pillion.NotFound, "absent.onnx", lambda: open_session(tmp_path / "absent.onnx")),
        (pillion.InvalidRequest, "not a file", lambda: open_session(tmp_path)),
        (pillion.ModelError, "not an ONNX file", lambda: open_session(b"\xff" * 9)),
        (TypeError, "got int", lambda: open_session(3)),
        (ValueError, '"b"', lambda: session.run(None, {"a": X})),
        (ValueError, "float64", lambda: session.run(None, {"a": X, "b": X.astype(float)})),
        (ValueError, "other", lambda: session.run(["other"], PAIR)),
        (TypeError, "list", lambda: session.run("sum", PAIR)),
        (pillion.Cancelled, "terminate", lambda: session.run(None, PAIR, stop)),
        (AttributeError, "not support 'end_profiling'", lambda: session.end_profiling()),
    ]:
        with pytest.raises(kind, match=words):
            mistake()
    with pytest.raises(pillion.Unavailable, match="pillion serve"):
        pillion.InferenceSession(FIXTURES / "pair.onnx", socket=tmp_path / "nobody")
    monkeypatch.setenv("PILLION_SESSION_SETTINGS", "max_batch=8")
    with pytest.raises(pillion.InvalidRequest, match="JSON"):
        open_session(FIXTURES / "pair.onnx")


def test_workers_that_start_at_once_share_one_model_and_one_batch(daemon, tmp_path):
    code = """
import pathlib, sys, pillion
path, number = pathlib.Path(sys.argv[1]), int(sys.argv[2])
model = path.read_bytes() if number % 2 else path
session = pillion.InferenceSession(model, settings={"max_batch": 4, "max_wait": 60})
assert session.run(None, {"x": [[number]]})[0].tolist() == [[2 * number]]
"""
    copies = [shutil.copy(FIXTURES / "double.onnx", tmp_path / f"{at}.onnx") for at in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda at: succeeded(python(daemon, code, copies[at], str(at))), range(4)))
    (model,) = daemon.models().values()
    assert (model["requests"], model["batches"]) == (4, 1)


def test_sessions_share_one_connection(open_session, client):
    sessions = [open_session(FIXTURES / f"{name}.onnx") for name in ("pair", "double")]
    assert len(client.status()["clients"]) == len(sessions)


def test_it_survives_fork_and_the_loss_of_its_file(open_session, daemon, tmp_path):
    session = open_session(scaling(tmp_path / "m.onnx", 3))
    (before,) = session.run(None, {"x": X})
    os.remove(tmp_path / "m.onnx")

    def work():
        assert_scales(session, 3)
        np.testing.assert_array_equal(before, X * 3)

    workers = [multiprocessing.get_context("fork").Process(target=work) for _ in range(4)]
    for worker in workers:
        worker.start()
    assert_scales(session, 3)
    for worker in workers:
        worker.join(PATIENCE)
    assert [worker.exitcode for worker in workers] == [0] * 4
    assert len(daemon.models()) == 1


def test_it_loads_again_after_a_restart(open_session, daemon, start, tmp_path):
    deleted, renamed_over, overwritten = (
        open_session(scaling(tmp_path / f"{factor}.onnx", factor)) for factor in (2, 3, 4)
    )
    from_bytes = open_session(scaling(tmp_path / "5.onnx", 5).read_bytes())
    os.remove(tmp_path / "2.onnx")
    os.replace(tmp_path / "5.onnx", tmp_path / "3.onnx")
    scaling(tmp_path / "4.onnx", 9)
    daemon.stop()
    start()
    for session, factor in ((deleted, 2), (renamed_over, 3), (from_bytes, 5)):
        assert_scales(session, factor)
    with pytest.raises(pillion.ModelError, match="changed since"):
        overwritten.run(None, {"x": X})


def test_an_interrupted_run_in_place_is_not_resent(open_session, daemon, client, start, tmp_path):
    session = open_session(scaling(tmp_path / "m.onnx", 2), settings={"max_wait": 60})
    binding, x = session.io_binding(), X.copy()
    binding.bind_cpu_input("x", x)
    binding.bind_output("y", "cpu", 0, x.dtype, x.shape, x.ctypes.data)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(session.run_with_iobinding, binding)
        eventually(lambda: any(peer["in_flight"] for peer in client.status()["clients"]))
        daemon.stop()
        successor = start()
        assert isinstance(waiting.exception(PATIENCE), pillion.Unavailable)
    assert successor.models() == {}


def test_no_other_model_takes_its_place(open_session, daemon, client, tmp_path):
    path = tmp_path / "model.onnx"
    session = open_session(scaling(path, 2))
    client.unload(*daemon.models())
    os.remove(path)
    successor = open_session(scaling(path, 3))
    client.load(scaling(tmp_path / "other.onnx", 4))
    for name in daemon.models():
        daemon.load(scaling(tmp_path / "another.onnx", 5), "--name", name)
    assert_scales(session, 2)
    assert_scales(successor, 3)


def test_one_graph_with_other_external_weights_is_another_model(open_session, client, tmp_path):
    sessions = {}
    for factor in (2, 3):
        (tmp_path / str(factor)).mkdir()
        path = tmp_path / str(factor) / "m.onnx"
        model = onnx.load(scaling(path, [factor] * 3))
        onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
        sessions[factor] = open_session(path)
    assert (tmp_path / "2/m.onnx").read_bytes() == (tmp_path / "3/m.onnx").read_bytes()
    for factor, session in sessions.items():
        assert_scales(session, factor)
    np.full(3, 4, np.float32).tofile(tmp_path / "2/weights")
    client.unload("m")
    with pytest.raises(pillion.ModelError, match="changed since"):
        sessions[2].run(None, {"x": X})
