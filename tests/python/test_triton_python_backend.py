"""Triton's `model.py` files, run as providers."""

import json
import os
import re
import shutil
import signal
import textwrap

import numpy as np
import pillion
import pytest
from harness import PATIENCE, ROOT, Daemon, eventually

REPOSITORY = ROOT / "tests/fixtures/python_backend"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("daemon")
    (folder / "pillion.toml").write_text('response_cache = "1 MiB"')
    daemon = Daemon(folder, REPOSITORY, "--http", "0")
    yield daemon.wait_until_listening()
    daemon.stop()


@pytest.fixture(scope="module")
def shared(server):
    """Gives a model of the repository by name. The tests of this file share them."""
    with pillion.connect(server.socket) as client:
        yield client.model


def witness(model, text="", numbers=((1, 2, 3, 4),)):
    result = model.infer({"numbers": [numbers], "text": [[text]]})
    return result["sum"], json.loads(result["seen"].item())


def test_initialize_gets_its_arguments_and_siblings_can_be_imported(shared):
    _, seen = witness(shared("witness"), "stdin")
    config = json.loads(seen["args"].pop("model_config"))
    assert config["parameters"]["greeting"]["string_value"] == "hello"
    assert seen["args"] == {
        "model_instance_kind": "CPU",
        "model_instance_name": "witness_0",
        "model_instance_device_id": "0",
        "model_repository": str(REPOSITORY / "witness"),
        "model_version": "1",
        "model_name": "witness",
    }
    assert (seen["folder"], seen["stdin"]) == (str(REPOSITORY / "witness/1"), "")


def test_warm_up_comes_first_and_each_request_has_its_own_data(shared):
    *zeros, [(random, text)], file = witness(shared("witness"))[1]["batches"][:4]
    # The model adds 100 to each input, in place.
    assert zeros == 2 * [2 * [[[[[[100, 100], [100, 100]]]], "warm"]]]
    assert len(np.unique(random)) > 1 and text == ""
    assert file == [[[[[[101, 102], [103, 104]]]], ""]]


def test_inputs_are_reshaped_and_may_be_kept_and_written_to(shared):
    numbers = np.arange(12, dtype=np.int32).reshape(3, 4)
    total, _ = witness(shared("witness"), "first", numbers)
    np.testing.assert_array_equal(total, np.array([[66]], np.int32), strict=True)
    kept = witness(shared("witness"), "later", -numbers)[1]["batches"][-2]
    assert kept == [[(numbers + 100).reshape(1, 3, 2, 2).tolist(), "first"]]


def test_no_rows_are_answered_in_the_configs_shapes_without_the_model(shared):
    witness(shared("witness"), "before")
    inputs = {"numbers": np.zeros((0, 1, 4), np.int32), "text": np.empty((0, 1), object)}
    assert [array.shape for array in shared("witness").infer(inputs).values()] == [(0, 1)] * 2
    assert witness(shared("witness"))[1]["batches"][-2][0][1] == "before"


@pytest.mark.parametrize(("rows", "words"), [((5, 5), "max_batch_size is 4"), ((1, 2), "as many")])
def test_rows_that_a_model_does_not_expect_are_refused(shared, rows, words):
    inputs = {"numbers": np.zeros((rows[0], 1, 4), np.int32), "text": [[""]] * rows[1]}
    with pytest.raises(pillion.InvalidRequest, match=words):
        shared("witness").infer(inputs)


def together(model, *requests):
    """One batch of (manner, rows). It waits until it is full, so they make 4 rows."""
    return [model.submit([[manner]] * rows) for manner, rows in requests]


def call_of(pending):
    return pending.result()["call"].flat[0].decode().split(":")


def test_a_batch_comes_as_separate_requests(shared):
    pending = together(shared("sloppy"), ("plain", 1), ("plain", 2), ("int64", 1))
    calls, places = zip(*map(call_of, pending), strict=True)
    assert len(set(calls)) == 1 and places == ("0/3", "1/3", "2/3")
    assert [it.result()["number"].tolist() for it in pending] == [[[7]], [[7], [7]], [[7]]]
    assert pending[0].result().stats.batch_size == 4


def test_an_error_response_reaches_only_its_request_and_nothing_runs_twice(shared):
    manners = ("plain", "error", "invalid", "plain")
    first, error, invalid, last = together(shared("sloppy"), *((it, 1) for it in manners))
    call, place = call_of(first)
    assert (place, call_of(last)) == ("0/4", [call, "3/4"])
    with pytest.raises(pillion.ModelError, match=f"refused in {call}:1/4$"):
        error.result()
    with pytest.raises(pillion.InvalidRequest, match=f"refused in {call}:2/4$"):
        invalid.result()
    # An outcome is given out once.
    again = together(shared("sloppy"), ("plain", 1), ("plain", 3))
    assert [call_of(it)[0] for it in again] == 2 * [str(int(call) + 1)]


@pytest.mark.parametrize(
    "shapes",
    [
        {"wide": (2, 3), "plain": (2, 1)},
        {"flat": (2,), "plain": (2, 1)},
        {"scalar": (), "plain": (2, 1)},
        {"one more": (3, 1), "one less": (1, 1)},
    ],
)
def test_outputs_that_cannot_be_joined_reach_their_requests(shared, shapes):
    pending = together(shared("sloppy"), *((manner, 2) for manner in shapes))
    assert [it.result()["number"].shape for it in pending] == list(shapes.values())
    assert [call_of(it)[1] for it in pending] == ["0/2", "1/2"]


@pytest.mark.parametrize(
    ("manner", "words"),
    [
        ("raise", r"TritonModelException: it broke \(.*sloppy/1/model.py, line \d+\)"),
        ("left out", "has no 'load_model'"),
        ("short", "a response for each request: 1, got 0"),
        ("none", "without sending a response"),
        ("missing", r"lacks the outputs \['call'\]"),
        ("twice", "'number' twice"),
        ("huge", "'number': expected int32, got int64 values that it cannot hold"),
        ("fraction", "'number': expected int32, got float64 values that it cannot hold"),
        ("text", "'number': the config says int32"),
    ],
)
def test_a_fault_fails_one_request_and_names_its_cause(shared, manner, words):
    faulty, other = together(shared("sloppy"), (manner, 1), ("plain", 3))
    with pytest.raises(pillion.ModelError, match=words):
        faulty.result()
    assert other.result()["number"].tolist() == [[7]] * 3


def test_objects_become_strings_and_unlisted_outputs_are_left_out(shared):
    objects, extra = together(shared("sloppy"), ("objects", 2), ("extra", 2))
    assert objects.result()["call"].tolist() == [b"1", "é".encode(), b"None", b"\xff\0"]
    assert list(extra.result()) == ["number", "call"]


def test_a_request_is_never_split(shared):
    with pytest.raises(pillion.InvalidRequest, match="max_batch_size is 4, got 8"):
        shared("sloppy").infer([["plain"]] * 8)


def test_a_plain_model_may_use_the_sender_and_the_cache(shared):
    first, second = (shared("deferred").infer([0.25, 3]) for _ in range(2))
    np.testing.assert_array_equal(first["twice"], np.float32([0.5, 6]), strict=True)
    assert second.stats.batch_reason == "cached"


def test_its_cache_is_off_unless_the_daemon_has_one(start):
    daemon = start(REPOSITORY / "deferred")
    with pillion.connect(daemon.socket) as client:
        reasons = [client.model("deferred").infer([1]).stats.batch_reason for _ in range(2)]
    assert "cached" not in reasons
    assert "`response_cache` is off" in daemon.models()["deferred"]["notes"][0]


def call(shared, model, inputs, version=-1, outputs=(), decoupled=False):
    order = {"model": model, "version": version, "inputs": inputs, "outputs": outputs}
    result = shared("caller").infer([[json.dumps(order | {"decoupled": decoupled})]])
    report = json.loads(result["report"].item())
    assert report["ready"] == (model != "absent")
    assert report["exec"] == report["async_exec"]
    return report["exec"]


def test_a_model_calls_others(shared):
    shared("witness")
    inputs = {"numbers": ("int32", [[[1, 2, 3, 4]]]), "text": ("object", [["é"]])}
    for version in (-1, 1):
        assert call(shared, "witness", inputs, version, ["sum"]) == [{"sum": [[10]]}]
    assert "witness@2" in call(shared, "witness", inputs, 2)[0]
    assert "absent" in call(shared, "absent", inputs)[0]


def test_a_model_calls_a_decoupled_one(shared):
    shared("counter")
    inputs = {"manner": ("object", ["error"]), "count": ("int64", [2])}
    *parts, error = call(shared, "counter", inputs, decoupled=True)
    assert parts == [{"number": [0]}, {"number": [1]}] and "no more" in error
    assert "decoupled=True" in call(shared, "counter", inputs)[0]


def count(model, manner, count):
    return model.stream({"manner": [manner], "count": [count]}, prefetch=1, timeout=PATIENCE)


def numbers(parts):
    return [int(part["number"][0]) for part in parts]


@pytest.mark.parametrize("manner", ["inline", "thread"])
@pytest.mark.parametrize("parts", [0, 50])
def test_a_decoupled_model_streams(shared, manner, parts):
    assert numbers(count(shared("counter"), manner, parts)) == list(range(parts))


@pytest.mark.parametrize(
    ("manner", "words"),
    [("error", "no more"), ("raise", "ValueError: it broke"), ("forget", "COMPLETE_FINAL")],
)
def test_a_stream_fails_after_the_parts_before_its_fault(shared, manner, words):
    stream = count(shared("counter"), manner, 2)
    assert numbers([next(stream), next(stream)]) == [0, 1]
    with pytest.raises(pillion.ModelError, match=words):
        next(stream)


def test_streams_that_wait_hold_up_no_other(shared):
    client = shared("counter")._client

    def offers():
        return {model["name"]: model["instances"] for model in client.status()["models"]}

    eventually(lambda: offers()["counter"] == 32)
    waiting = [count(shared("counter"), "gated", 3) for _ in range(16)]
    assert numbers(map(next, waiting)) == [0] * 16
    assert numbers(count(shared("counter"), "open", 1)) == [0]
    assert all(numbers(stream) == [1, 2] for stream in waiting)


def test_an_async_decoupled_model_takes_requests_while_others_wait(shared):
    model = shared("async_counter")
    waiting = [model.stream([2], timeout=PATIENCE) for _ in range(3)]
    assert numbers(map(next, waiting)) == [0] * 3
    with pytest.raises(pillion.ModelError, match="ValueError: it cannot count down"):
        list(model.stream([-1]))
    assert numbers(model.stream([0])) == []
    assert all(numbers(stream) == [1] for stream in waiting)


def test_a_sender_waits_for_its_reader_and_sees_it_leave(shared):
    def tally():
        return next(count(shared("counter"), "tally", 0))["number"].tolist()

    with count(shared("counter"), "large", 100) as stream:
        assert numbers([next(stream), next(stream)]) == [0, 1]
        # Parts are of 8 MiB, so 8 wait in the process.
        eventually(lambda: tally()[0] >= 10)
        assert all(tally()[0] <= 12 for _ in range(50)) and tally()[1] == 0
    eventually(lambda: tally()[1] == 1)


def test_auto_complete_config_is_reported_with_its_defaults(server, shared):
    shared("caller")
    config = json.loads(server.fetch("/models/caller/config")[1])
    assert config["max_batch_size"] == 2
    assert config["dynamic_batching"]["max_queue_delay_microseconds"] == 0
    assert (config["input"][0]["dims"], config["input"][0]["optional"]) == ([1], False)
    assert (config["output"][0]["name"], config["output"][0]["label_filename"]) == ("report", "")


def test_an_unload_finalizes_but_the_end_of_a_child_does_not(start):
    daemon = start(REPOSITORY / "witness", REPOSITORY / "counter")
    with pillion.connect(daemon.socket) as client:
        model = client.model("witness")
        witness(model, "fork"), witness(model)
        stream = count(client.model("counter"), "gated", 2)
        next(stream)
        assert "has left" not in daemon.log.read_text()
        for name in ("witness", "counter"):
            client.unload(name)
            eventually(lambda name=name: f"the {name} has left" in daemon.log.read_text())
        with pytest.raises(pillion.Error, match=r"stop|unloaded"):
            next(stream)


def test_a_process_that_ends_is_started_again(start):
    daemon = start(REPOSITORY / "deferred")

    def started():
        return re.findall(r"started .*pid=(\d+)", daemon.log.read_text())

    with pillion.connect(daemon.socket) as client:
        model = client.model("deferred")
        os.kill(int(started()[-1]), signal.SIGKILL)
        eventually(lambda: "a provider has died" in daemon.log.read_text())
        assert model.infer([1])["twice"] == 2


def test_a_reload_replaces_a_model_with_one_of_other_tensors(start, tmp_path):
    folder = shutil.copytree(REPOSITORY / "sloppy", tmp_path / "models/name")
    daemon = start(folder.parent)
    with pillion.connect(daemon.socket) as client:
        assert client.model("name").max_batch == 4
        shutil.copytree(REPOSITORY / "deferred", folder, dirs_exist_ok=True)
        daemon.process.send_signal(signal.SIGHUP)
        eventually(lambda: client.model("name").max_batch is None)
        assert client.model("name").infer([1])["twice"] == 2


def completing(statement):
    return f"def auto_complete_config(config):\n    {statement}\n    return config"


X = '"name": "x", "data_type": "TYPE_FP32", "dims": [1]'
INPUT = 'input { name: "x" data_type: TYPE_FP32 dims: [ 2 ] }'
WARM_UP = INPUT + ' model_warmup { name: "w" batch_size: 1 inputs { key: "x" value { %s } } }'
LEAVES_A_THREAD = """def initialize(self, args):
    import threading
    threading.Thread(target=threading.Event().wait).start()
    args["absent"]"""


@pytest.mark.parametrize(
    ("config", "members", "words"),
    [
        ("", "def initialize(:", ["SyntaxError", "model.py, line 3"]),
        ("", "import absent", ["ModuleNotFoundError", "'absent'", "model.py, line 3"]),
        ("", LEAVES_A_THREAD, ["KeyError: 'absent'", "model.py, line 6"]),
        ("", "del execute", ["no class TritonPythonModel with a method `execute`"]),
        ("", completing("return None"), ["must return the ModelConfig"]),
        (
            "sequence_batching {}",
            completing("config.set_dynamic_batching()"),
            ["sequence_batching"],
        ),
        (INPUT, completing(f"config.add_input({{{X}}})"), ["dims is [2], got [1]", "line 4"]),
        (
            INPUT,
            completing('config.as_dict()["input"][0]["allow_ragged_batch"] = True'),
            ["'x'", "ragged"],
        ),
        (WARM_UP % "data_type: TYPE_FP32 dims: [ 2 ] zero_data: true", "", ["'w'", "ZeroDivision"]),
        (WARM_UP % "data_type: TYPE_FP32 dims: [ 3 ] zero_data: true", "", ["'w'", "float32 [3]"]),
        (WARM_UP % 'data_type: TYPE_FP32 dims: [ 2 ] input_data_file: "f"', "", ["warmup/f"]),
    ],
)
def test_a_model_that_cannot_start_says_why(start, tmp_path, config, members, words):
    folder = tmp_path / "broken"
    (folder / "1").mkdir(parents=True)
    (folder / "config.pbtxt").write_text(f'backend: "python" {config}')
    body = textwrap.indent(f"def execute(self, requests): 1 / 0\n{members}", "    ")
    (folder / "1/model.py").write_text(f"class TritonPythonModel:\n{body}\n")
    with pillion.connect(start(folder).socket) as client, pytest.raises(pillion.Error) as caught:
        client.model("broken")
    assert all(word in str(caught.value) for word in words), caught.value
