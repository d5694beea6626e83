"""Sequences whose state the daemon keeps. The Triton here has no backend that has such state."""

import json
import re
import subprocess

import numpy as np
import pytest
import repositories
import servers
from clients import PATIENCE, Client, assert_same, eventually, floats, header, strings
from differences import INVALID

SILERO = servers.ROOT / ".cache/vad/silero_vad/data/silero_vad.onnx"
PATIENT = "max_sequence_idle_microseconds: 600000000"
VAD = f"""
    input {{ name: "input" data_type: TYPE_FP32 dims: [ 1, 576 ] }}
    input {{ name: "sr" data_type: TYPE_INT64 dims: [ 1 ] }}
    output {{ name: "output" data_type: TYPE_FP32 dims: [ 1, 1 ] }}
    sequence_batching {{
        {PATIENT}
        state {{
            input_name: "state" output_name: "stateN" data_type: TYPE_FP32 dims: [ 2, 1, 128 ]
            initial_state {{
                name: "silence" data_type: TYPE_FP32 dims: [ 2, 1, 128 ] zero_data: true
            }}
        }}
    }}
"""
REFERENCE = """
import sys, numpy as np, voices
sound = np.array([voices.chunks(seed, 50) for seed in range(8)])
speech = np.array(list(voices.alone(sound)), np.float32)
np.savez(sys.argv[1], sound=sound, speech=speech[..., None, None])
"""
RESETTING = """(float[N,2] x, float[N,2] before, int32[N,1] start, uint64[N,1] id)
    => (float[N,2] y, float[N,2] after, uint64[N,1] told) {
    starts = Cast<to=9>(start)
    sum = Add(x, before)
    after = Where(starts, x, sum)
    y = Neg(after)
    told = Identity(id)
}"""
CONTROLLED = f"""
    max_batch_size: 4
    input {{ name: "x" data_type: TYPE_FP32 dims: [ 2 ] }}
    sequence_batching {{
        {PATIENT}
        oldest {{ preferred_batch_size: 3 max_queue_delay_microseconds: 500000 }}
        control_input {{ name: "start" control {{ int32_false_true: [ 0, 1 ] }} }}
        control_input {{
            name: "id" control {{ kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_UINT64 }}
        }}
        state {{ input_name: "before" output_name: "after" data_type: TYPE_FP32 dims: [ 2 ] }}
    }}
"""
GROWING = (
    "(float[N,K] x, float[N,L] before) => (float[N,M] after) { after = Concat<axis=1>(before, x) }"
)
STATE = """
    max_batch_size: 2
    input { name: "x" data_type: TYPE_%(type)s dims: [ -1 ] }
    output { name: "after" data_type: TYPE_%(type)s dims: [ -1 ] }
    sequence_batching {
        max_sequence_idle_microseconds: %(idle)d
        state {
            input_name: "%(input)s" output_name: "after" data_type: TYPE_%(type)s dims: [ -1 ]
            initial_state { name: "first" data_type: TYPE_%(type)s dims: [ 2 ] data_file: "first" }
        }
    }
"""
PLAIN = {"type": "FP32", "idle": 2**64 - 1, "input": "before"}
JOINING = """
import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(*(it.as_numpy() for it in request.inputs())) for request in requests]

    def answer(self, x, before):
        after = np.concatenate([before, x], axis=1)
        return pb_utils.InferenceResponse([pb_utils.Tensor("after", after)])
"""
CHAIN = """
    platform: "ensemble" max_batch_size: 2 response_cache { enable: true }
    input { name: "x" data_type: TYPE_FP32 dims: [ -1 ] }
    output { name: "after" data_type: TYPE_FP32 dims: [ -1 ] }
    ensemble_scheduling { step [
        { model_name: "double" input_map { key: "x" value: "x" }
          output_map { key: "y" value: "y" } },
        { model_name: "growing" input_map { key: "x" value: "y" }
          output_map { key: "after" value: "after" } }
    ] }
"""
SETTINGS = """
    response_cache = "1 MiB"
    models.chorus = { max_batch = 8, max_wait = "200ms" }
    models.stalled = { max_wait = "50s" }
"""
NATIVE = """
import sys, numpy as np, pillion
sound, speech = (it[0] for it in np.load(sys.argv[2]).values())
with pillion.connect(sys.argv[1]).model("vad").sequence() as voice:
    answers = [voice.infer({"input": it, "sr": np.array(16000)})["output"] for it in sound]
np.testing.assert_allclose(answers, speech, atol=1e-5)
"""
SCALING = "(float[N,1] x, float k, float[N,1] a) => (float[N,1] y, float[N,1] b) { %s }"
STALLED = f"""
    sequence_batching {{
        {PATIENT} state {{ input_name: "a" output_name: "b" data_type: TYPE_FP32 dims: [ -1, 1 ] }}
    }}
"""
FILES = {
    "stalled/config.pbtxt": STALLED,
    "stalled/1/model.onnx": SCALING % "b = Add(a, x) y = Mul(b, k)",
    "vad/config.pbtxt": VAD,
    "vad/1/model.onnx": SILERO,
    "chorus/config.pbtxt": VAD,
    "chorus/1/model.onnx": SILERO,
    "controlled/config.pbtxt": CONTROLLED,
    "controlled/1/model.onnx": RESETTING,
    "words/config.pbtxt": STATE % (PLAIN | {"type": "STRING"}),
    "words/1/model.py": JOINING,
    "words/initial_state/first": "\1\0\0\0a\2\0\0\0bc",
    "double/config.pbtxt": "instance_group { count: 2 }",
    "double/1/model.onnx": servers.FIXTURES / "double.onnx",
    "chain/config.pbtxt": CHAIN,
}
for name, own in {"growing": {}, "brief": {"idle": 20_000}, "misnamed": {"input": "old"}}.items():
    FILES[f"{name}/config.pbtxt"] = STATE % (PLAIN | own)
    FILES[f"{name}/1/model.onnx"] = GROWING
    # The floats 2 and 8.
    FILES[f"{name}/initial_state/first"] = "\0\0\0@\0\0\0A and more"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("state")
    (folder / "pillion.toml").write_text(SETTINGS)
    with servers.pillion(repositories.make(folder, FILES), f"--config={folder}/pillion.toml") as it:
        yield it


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    file = tmp_path_factory.mktemp("voices") / "voices.npz"
    command = [servers.ROOT / ".venv/bin/python", "-c", REFERENCE, file]
    subprocess.run(command, cwd=servers.ROOT / "tests/python", check=True)
    return file


@pytest.fixture(scope="module")
def voices(recording):
    sound, speech = np.load(recording).values()
    assert speech.min() < 0.1 and speech.max() > 0.9
    return sound, speech


def status(server, model):
    models = json.loads(server.run("status", "--json").stdout)["models"]
    return next(it for it in models if it["name"] == model)


def marks(its_id, at, count):
    return {"sequence_id": its_id, "sequence_start": at == 0, "sequence_end": at == count - 1}


def chunk(samples):
    return {"input": samples, "sr": np.array([16000])}


def test_silero_vad_answers_each_voice_as_onnx_runtime_does(client, voices):
    sound, speech = voices
    for at in range(sound.shape[1]):
        waits = [
            client.submit("vad", chunk(voice[at]), **marks(f"voice {number}", at, len(voice)))
            for number, voice in enumerate(sound)
        ]
        answers = [wait().as_numpy("output") for wait in waits]
        np.testing.assert_allclose(answers, speech[:, at], atol=1e-5)


def test_silero_vad_on_a_stream_shares_batches(server, grpc, voices):
    (sound, speech), chunks = voices, voices[0].shape[1]
    eventually(lambda: status(server, "chorus")["max_batch"])
    with grpc.stream() as answers:
        for at, number in np.ndindex(chunks, len(sound)):
            inputs = grpc.inputs(**chunk(sound[number, at]))
            grpc.real.async_stream_infer("chorus", inputs, **marks(number + 1, at, chunks + 1))
        results = [answers.result() for _ in range(speech.size)]
    assert [it["name"] for it in header(results[0])["outputs"]] == ["output"]
    answered = [it.as_numpy("output") for it in results]
    np.testing.assert_allclose(answered, speech.swapaxes(0, 1).reshape(-1, 1, 1), atol=1e-5)
    _, batches, requests = grpc.counts("chorus")
    assert requests == speech.size and batches < requests / 2
    assert status(server, "chorus")["sequences"]["open"] == len(sound)


def test_a_native_client_has_sequences_of_the_same_model(server, recording):
    command = [servers.ROOT / ".venv/bin/python", "-c", NATIVE, server.socket, recording]
    subprocess.run(command, check=True, timeout=PATIENCE)


def test_controls_and_state_are_hidden_and_sequences_share_a_batch(client):
    metadata = client.get_model_metadata("controlled")
    assert [it["name"] for it in metadata["inputs"] + metadata["outputs"]] == ["x", "y", "told"]
    before = client.counts("controlled")
    for at in range(3):
        waits = {
            it: client.submit("controlled", {"x": floats([it, 1])}, **marks(it, at, 3))
            for it in (1, 2, 3)
        }
        for its_id, wait in waits.items():
            result = wait()
            assert_same(result.as_numpy("y"), -(at + 1) * floats([its_id, 1]))
            assert_same(result.as_numpy("told"), np.array([[its_id]], np.uint64))
    rows, batches, requests = client.counts("controlled") - before
    assert rows == requests == 9 and batches < 9


@pytest.mark.parametrize(
    "model, first, given",
    [("growing", floats(2, 8), floats(1)), ("words", strings(b"a", b"bc"), strings(b"d"))],
)
def test_state_starts_from_its_file_and_may_grow(client, model, first, given):
    for at in 0, 1, 2, 0:
        result = client.infer(model, {"x": given[None]}, **marks(7, at, 3))
        assert_same(result.as_numpy("after"), np.concatenate([first, *(at + 1) * [given]])[None])


def test_a_refused_request_leaves_the_state_as_it_was(client):
    client.infer("growing", {"x": floats([1])}, **marks(8, 0, 3))
    with client.refused(INVALID, "before"):
        client.infer("growing", {"x": floats([1]), "before": floats([1])}, **marks(8, 1, 3))
    result = client.infer("growing", {"x": floats([3])}, **marks(8, 2, 3))
    assert_same(result.as_numpy("after"), floats([2, 8, 1, 3]))


def test_idle_state_is_freed_and_never_replaced_in_silence(server, grpc):
    grpc.infer("brief", {"x": floats([1])}, **marks(1, 0, 3))
    freed = {"open": 0, "state_bytes": 0, "started": 1, "expired": 1}
    eventually(lambda: status(server, "brief")["sequences"] == freed)
    with grpc.refused(INVALID, "must specify the START flag"):
        grpc.infer("brief", {"x": floats([1])}, **marks(1, 1, 3))


def test_an_unload_ends_every_sequence(grpc):
    grpc.infer("growing", {"x": floats([1])}, **marks(9, 0, 3))
    grpc.unload_model("growing"), grpc.load_model("growing")
    with grpc.refused(INVALID, "must specify the START flag"):
        grpc.infer("growing", {"x": floats([1])}, **marks(9, 1, 3))


def test_a_sequence_outlasts_a_sleep_and_a_reload_that_changes_nothing(tmp_path):
    files = {place: it for place, it in FILES.items() if place.startswith(("growing/", "double/"))}
    (tmp_path / "pillion.toml").write_text('model_memory = "1 B"')
    arguments = repositories.make(tmp_path, files), f"--config={tmp_path}/pillion.toml"
    with servers.pillion(*arguments) as server, Client(server, "grpc") as client:
        client.infer("growing", {"x": floats([1])}, **marks(1, 0, 3))
        client.load_model("growing")
        client.infer("growing", {"x": floats([3])}, **marks(1, 1, 3))

        def is_asleep():
            client.unload_model("double"), client.load_model("double")
            return status(server, "growing")["state"] == "asleep"

        eventually(is_asleep)
        for at, x in enumerate([5, 7], 1):
            result = client.infer("growing", {"x": floats([x])}, **marks(1, at, 3))
        assert_same(result.as_numpy("after"), floats([2, 8, 1, 3, 5, 7]))


def test_a_caller_that_leaves_ends_its_sequence_while_that_waits_for_a_batch(server, grpc):
    eventually(lambda: status(server, "stalled")["max_batch"])
    inputs = grpc.inputs(x=floats([1]), k=floats(2))
    call = grpc.real.async_infer("stalled", inputs, lambda **_: None, **marks(1, 0, 3))
    eventually(lambda: status(server, "stalled")["sequences"]["open"] == 1)
    call.cancel()
    eventually(lambda: status(server, "stalled")["sequences"]["open"] == 0)
    with grpc.refused(INVALID, "must specify the START flag"):
        grpc.infer("stalled", inputs, **marks(1, 1, 3))


def test_an_ensemble_keeps_a_sequence_in_order_and_out_of_its_cache(grpc):
    # The long ones would be overtaken in its first step.
    sent = [np.full((1, length), length, np.float32) for length in 4 * [200_000, 1, 1]]
    with grpc.stream() as answers:
        for at, x in enumerate(sent):
            grpc.real.async_stream_infer("chain", grpc.inputs(x=x), **marks(5, at, len(sent)))
        last = [answers.result() for _ in sent][-1]
    assert_same(last.as_numpy("after"), 2 * np.concatenate([floats([1, 4]), *sent], axis=1))


def test_state_that_the_model_lacks_refuses_it(grpc):
    [reason] = [it["reason"] for it in grpc.index() if it["state"] != "READY"]
    assert '`sequence_batching.state` "old": the model has no input "old"' in reason


@pytest.mark.parametrize("way", [["-i", "http", "--sync"], ["-i", "grpc", "--streaming"]])
def test_perf_analyzer_runs_a_sequence_model(server, voices, tmp_path, way):
    steps = [{"input": it.ravel().tolist(), "sr": [16000]} for it in voices[0][0, :5]]
    (tmp_path / "data.json").write_text(json.dumps({"data": [steps]}))
    before = status(server, "vad")["sequences"]["started"]
    command = [servers.installed("perf_analyzer"), "-m", "vad", "-u", server.address(way[1]), *way]
    command += ["--input-data", tmp_path / "data.json", "--concurrency-range=4"]
    run = subprocess.run(
        [*command, "--request-count=200"], capture_output=True, text=True, timeout=PATIENCE
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert int(re.search(r"Sequence count: (\d+)", run.stdout)[1]) >= 30
    assert status(server, "vad")["sequences"]["started"] - before >= 40
