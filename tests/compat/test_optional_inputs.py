"""Inputs that a request may leave out."""

import json

import numpy as np
import pytest
import repositories
import servers
from clients import Client, assert_same, floats, ints, strings
from differences import INVALID
from stand_ins import stand_in_machine

TELLS = """
import json
import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request, len(requests)) for request in requests]

    def answer(self, request, batch):
        seen = {it.name(): str(it.as_numpy().tolist()) for it in request.inputs()}
        seen = np.array([[json.dumps({**seen, "batch": batch})]], object)
        return pb_utils.InferenceResponse([pb_utils.Tensor("SEEN", seen)])
"""
CALLS = """
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        call = lambda it: pb_utils.InferenceRequest("", 0, it.inputs(), ["SEEN"], "tells").exec()
        return [pb_utils.InferenceResponse(call(it).output_tensors()) for it in requests]
"""
TENSORS = """
    max_batch_size: 2
    input { name: "WORD" data_type: TYPE_STRING dims: [ 1 ] optional: true }
    input { name: "IN" data_type: TYPE_INT32 dims: [ 1 ] }
    output { name: "SEEN" data_type: TYPE_STRING dims: [ 1 ] }
"""
MORE = 'input { name: "MORE" data_type: TYPE_FP32 dims: [ 2 ] optional: true }'
CHAIN = """
    platform: "ensemble"
    ensemble_scheduling { step {
        model_name: "tells" model_version: -1 output_map { key: "SEEN" value: "SEEN" }
        input_map { key: "IN" value: "IN" } input_map { key: "WORD" value: "WORD" }
    } }
"""
FULL_BATCHES = "dynamic_batching { max_queue_delay_microseconds: 50000000 }"
PYTHON_FILES = {
    "tells/config.pbtxt": f'backend: "python" {TENSORS} {MORE}',
    "tells/1/model.py": TELLS,
    "pairs/config.pbtxt": f'backend: "python" {TENSORS} {FULL_BATCHES}',
    "pairs/1/model.py": TELLS,
    "calls/config.pbtxt": f'backend: "python" {TENSORS}',
    "calls/1/model.py": CALLS,
    "chain/config.pbtxt": TENSORS + CHAIN,
    "chain/1/.keep": "",
}
SHIFTED = """(float[N,3] x, float[3] shift, int64 column) => (float[N,3] y, float[N] picked)
    <float[3] shift = {10, 20, 30}, int64 column = {2}> {
    y = Add(x, shift)
    picked = Gather<axis=1>(y, column)
}"""
OVERRIDES = """
    input { name: "x" data_type: TYPE_FP32 dims: [ -1, 3 ] }
    input { name: "shift" data_type: TYPE_FP32 dims: [ 3 ] optional: true }
    input { name: "column" data_type: TYPE_INT64 dims: [ 1 ] optional: true }
"""
ONNX_FILES = {
    "shifted/config.pbtxt": OVERRIDES,
    "shifted/1/model.onnx": SHIFTED,
    "other/config.pbtxt": OVERRIDES,
    "other/1/model.onnx": SHIFTED.replace("{2}", "{1}"),
    "needy/config.pbtxt": OVERRIDES.replace("3 ] }", "3 ] optional: true }"),
    "needy/1/model.onnx": SHIFTED,
}
X = floats([1, 2, 3])


@pytest.fixture(scope="module", params=["triton", "pillion"])
def server(request, tmp_path_factory):
    repository = repositories.make(tmp_path_factory.mktemp("optional"), PYTHON_FILES)
    flags = ["--disable-auto-complete-config"] * (request.param == "triton")
    with getattr(servers, request.param)(repository, *flags) as server:
        yield server


def seen_by(result):
    return json.loads(result.as_numpy("SEEN").item())


@pytest.mark.parametrize("model", ["tells", "chain", "calls"])
def test_a_model_py_gets_only_what_was_sent(server, client, model):
    assert seen_by(client.infer(model, {"IN": ints([1])})) == {"IN": "[[1]]", "batch": 1}
    seen = seen_by(client.infer(model, {"IN": ints([1]), "WORD": strings([b"a"])}))
    assert seen == {"IN": "[[1]]", "WORD": "[[b'a']]", "batch": 1}
    # This Triton only counts a request's inputs.
    if server.name == "pillion":
        with client.refused(INVALID, 'input "IN"'):
            client.infer(model, {"WORD": strings([b"a"])})
    assert [it["optional"] for it in client.config(model)["input"][:2]] == [True, False]


def test_one_that_is_sent_is_checked(client):
    with client.refused(INVALID, "MORE"):
        client.infer("tells", {"IN": ints([1]), "MORE": floats([1, 2, 3])})


def test_requests_with_the_same_inputs_share_a_batch(grpc):
    word = {"WORD": strings([b"a"])}
    with grpc.stream() as answers:
        for number, more in enumerate([{}, {}, word, word]):
            grpc.real.async_stream_infer("pairs", grpc.inputs(IN=ints([number]), **more))
        for number, more in enumerate([{}, {}, *2 * [{"WORD": "[[b'a']]"}]]):
            assert seen_by(answers.result()) == {"IN": f"[[{number}]]", "batch": 2, **more}


@pytest.mark.parametrize("has_gpus", [False, True])
def test_an_initializer_may_be_overridden(tmp_path, has_gpus):
    variables = stand_in_machine(tmp_path / "machine") if has_gpus else {}
    repository = repositories.make(tmp_path, ONNX_FILES)
    with servers.pillion(repository, environment=variables) as it, Client(it, "grpc") as client:
        for model, more, y, picked in [
            ("shifted", {}, floats([11, 22, 33]), 33),
            ("shifted", {"shift": floats(1, 1, 1)}, X + 1, 4),
            ("shifted", {"column": np.array([0])}, floats([11, 22, 33]), 11),
            ("other", {}, floats([11, 22, 33]), 22),
        ]:
            result = client.infer(model, {"x": X, **more})
            assert_same(result.as_numpy("y"), y)
            assert_same(result.as_numpy("picked"), floats(picked))
        with client.refused(INVALID, "shift"):
            client.infer("shifted", {"x": X, "shift": floats(1)})
        [reason] = [it["reason"] for it in client.index() if it["state"] != "READY"]
        assert 'input "x" can be optional only if' in reason
