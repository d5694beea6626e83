"""A handle is one model: only a deliberate swap changes what it answers."""

import os
import signal
from pathlib import Path

import numpy as np
import onnx
import pillion
import pytest
from harness import MIGRAPHX_RUN, PATIENCE, eventually, save, thread_states
from make_models import build

X = np.array([[5]], np.float32)
CHANGED = "changed on disk since it was loaded"
OTHER = "other content than this handle was for"


def write(path, op):
    """In place. Add gives 10, Mul 25 and Sub 0."""
    return save(path, f"(float[N,1] x) => (float[N,1] y) {{ y = {op}(x, x) }}")


def answer(model):
    return model.infer(X)["y"].item()


def assert_refused(model, words):
    for _ in range(2):
        with pytest.raises(pillion.NotFound, match=words):
            answer(model)


def crash(daemon):
    (pid,) = daemon.serving()
    # A ring that is still marked as polled would take the next call, and lose it.
    eventually(lambda: set(thread_states(pid)) == {"S"})
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: not thread_states(pid))


def connect(daemon):
    return pillion.connect(daemon.socket, timeout=PATIENCE)


@pytest.fixture
def client(daemon):
    with connect(daemon) as client:
        yield client


@pytest.fixture
def add(tmp_path):
    return write(tmp_path / "add.onnx", "Add")


@pytest.fixture
def mul(tmp_path):
    return write(tmp_path / "mul.onnx", "Mul")


@pytest.mark.parametrize("is_restart", [False, True])
def test_a_file_that_was_overwritten_does_not_come_back(daemon, start, client, add, is_restart):
    model = client.load(add, name="m")
    write(add, "Mul")
    assert answer(model) == 10
    if is_restart:
        daemon.stop()
        daemon = start()
    else:
        crash(daemon)
    assert_refused(model, CHANGED)
    daemon.load(add, "--name", "m")
    assert answer(model) == 25


def test_a_restart_does_not_give_a_loaded_name_back_to_the_served_file(start, add, mul):
    daemon = start(add)
    with connect(daemon) as client:
        model = client.load(mul, name="add")
        assert answer(model) == 25
        daemon.stop()
        start(add)
        assert_refused(model, OTHER)
        assert answer(client.model("add")) == 10
        assert_refused(model, OTHER)
        assert answer(client.load(mul, name="add")) == answer(model) == 25


def test_a_served_file_changes_for_a_handle_by_sighup_alone(start, add):
    daemon = start(add)
    with connect(daemon) as client:
        model = client.model("add")
        write(add, "Mul")
        crash(daemon)
        assert_refused(model, CHANGED)
        assert CHANGED in daemon.models()["add"]["error"]

        daemon.stop()
        daemon = start(add)
        assert_refused(model, OTHER)
        daemon.process.send_signal(signal.SIGHUP)
        eventually(lambda: outcome(model) == 25)

        write(add, "Sub")
        daemon.process.send_signal(signal.SIGHUP)
        eventually(lambda: answer(client.model("add")) == 0)
        crash(daemon)
        assert answer(model) == 0


def outcome(model):
    try:
        return answer(model)
    except pillion.NotFound as error:
        return error


@pytest.mark.parametrize("is_prepared", [False, True])
def test_a_swap_survives_a_crash_and_no_restart_undoes_it(
    daemon, start, client, add, mul, is_prepared
):
    model, x = client.load(add, name="m"), client.empty(X.shape)
    x[...] = X
    run = model.prepare(x).run if is_prepared else lambda: model.infer(x)
    with connect(daemon) as other:
        idle = other.model("m")
        assert run()["y"] == 10
        daemon.load(mul, "--name", "m")
        assert [run()["y"].item() for _ in range(20)] == [25] * 20
        crash(daemon)
        assert run()["y"] == answer(idle) == 25

    for files, words in (([], "no model is called"), ([write(add.with_stem("m"), "Add")], OTHER)):
        daemon.stop()
        daemon = start(*files)
        with pytest.raises(pillion.NotFound, match=words):
            run()
    daemon.stop()
    start(write(add.with_stem("m"), "Mul"))
    assert run()["y"] == 25


def test_a_swap_that_a_crash_lost_does_not_bring_back_the_model_before(daemon, client, add, mul):
    model = client.load(add, name="m")
    daemon.load(mul, "--name", "m")
    write(mul, "Sub")
    crash(daemon)
    eventually(lambda: daemon.models()["m"]["state"] == "failed")
    assert_refused(model, "mul.onnx.*" + CHANGED)


def test_a_load_of_the_same_content_says_where_it_comes_from_now(daemon, client, add):
    daemon.load(add, "--name", "m")
    model = client.model("m")
    daemon.load(write(add.with_stem("copy"), "Add"), "--name", "m")
    write(add, "Mul")
    crash(daemon)
    assert answer(model) == 10


def chain(client, name, step):
    pipeline = pillion.Pipeline(name)
    pipeline.outputs(y=pipeline.model(step)(x=pipeline.input("x"))["y"])
    return client.load(pipeline)


def test_a_pipelines_steps_change_by_a_swap_alone(start, add, mul):
    daemon = start(add)
    with connect(daemon) as client:
        pipelines = [chain(client, "inner", "add"), chain(client, "outer", "inner")]

        def answers():
            return [answer(pipeline) for pipeline in pipelines]

        def restart():
            daemon.stop()
            return start(add)

        daemon = restart()
        assert answers() == [10, 10]
        daemon.load(mul, "--name", "add")
        assert answers() == [25, 25]
        crash(daemon)
        assert answers() == [25, 25]

        daemon = restart()
        for pipeline in pipelines:
            assert_refused(pipeline, '"add" has ' + OTHER)
        daemon.load(add)
        assert answers() == [10, 10]
        write(add, "Sub")
        crash(daemon)
        for pipeline in pipelines:
            with pytest.raises(pillion.NotFound, match=CHANGED):
                answer(pipeline)


def with_external_factor(folder, place):
    """Scales each of 4,096 columns by 2: enough for ONNX Runtime to map the file."""
    factor = onnx.numpy_helper.from_array(np.full(4096, 2, np.float32), "factor")
    body = "y = Mul(x, factor)"
    if place == "subgraph":
        body = """c = Size(x)  b = Cast<to = 9>(c)
            y = If(b) <then_branch = t () => (float[N,4096] u) { u = Mul(x, factor) },
                       else_branch = e () => (float[N,4096] v) { v = Identity(x) }>"""
    model = build(f"(float[N,4096] x) => (float[N,4096] y) {{ {body} }}")
    if place == "constant":
        model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["factor"], value=factor))
    else:
        graph = model.graph.node[-1].attribute[0].g if place == "subgraph" else model.graph
        graph.initializer.append(factor)
    options = {"save_as_external_data": True, "location": "weights", "convert_attribute": True}
    onnx.save(model, folder / "m.onnx", **options)
    return folder / "m.onnx", folder / "weights"


def factors(model, rows=1):
    result = model.infer(np.ones((rows, 4096), np.float32))
    return set(result["y"].flat), result.stats.fallback


@pytest.mark.parametrize("place", ["initializer", "constant", "subgraph"])
def test_external_weights_stay_as_loaded(start, tmp_path, monkeypatch, place):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    daemon, (path, weights) = start(), with_external_factor(tmp_path, place)
    with connect(daemon) as client:
        model = client.load(path, name="m")
        client.load(path)
        assert len(list(scratch.rglob("weights"))) == (place != "initializer")
        assert str(weights) not in Path(f"/proc/{daemon.serving()[0]}/maps").read_text()
        for content in (b"", np.full(4096, 3, np.float32).tobytes()):
            weights.write_bytes(content)
            assert factors(model)[0] == {2}
        crash(daemon)
        with pytest.raises(pillion.NotFound, match=CHANGED):
            factors(model)
        daemon.load(path, "--name", "m")
        assert factors(model)[0] == {3}
        client.unload("m")
        assert not list(scratch.rglob("weights"))


def test_later_compiles_and_the_fallback_use_the_weights_that_were_loaded(start, tmp_path):
    daemon = start("--engine", "migraphx-ref", prefix=[MIGRAPHX_RUN])
    path, weights = with_external_factor(tmp_path, "initializer")
    with connect(daemon) as client:
        # With no batches, each number of rows that recurs gets a program of its own.
        model = client.load(path, batch=False)
        weights.write_bytes(np.full(4096, 3, np.float32).tobytes())
        assert factors(model, rows=3) == ({2}, "cpu")

        def is_compiled():
            values, fallback = factors(model, rows=3)
            assert values == {2}
            return fallback is None

        eventually(is_compiled)


def test_a_session_loads_its_own_bytes_where_the_shared_copy_is_lost(start, add, mul, tmp_path):
    (tmp_path / "pillion.toml").write_text("model_memory = 0")
    daemon = start(add)
    session = pillion.InferenceSession(add.read_bytes(), socket=daemon.socket)
    assert list(daemon.models()) == ["add"]
    daemon.load(mul)
    write(add, "Sub")
    assert session.run(None, {"x": X})[0] == 10
