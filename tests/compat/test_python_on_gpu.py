"""A model.py whose tensors lie on a simulated GPU."""

import json

import numpy as np
import pytest
import repositories
import servers
from clients import Client, assert_same, floats
from stand_ins import stand_in_machine

MODEL = f"""
import json, os, sys
import numpy as np
import triton_python_backend_utils as pb_utils

os.environ["PILLION_TEST_API"] = "hip"
sys.path.append("{servers.ROOT}/tests/python/on_gpu")
import library
import pillion._foreign


class TritonPythonModel:
    def initialize(self, args):
        self.kind = args["model_instance_kind"]
        self.own = library.ByDlpack((1, 3), stream=library.new_stream())

    def execute(self, requests):
        return [self.answer(request, len(requests)) for request in requests]

    def answer(self, request, batch):
        given, manner = request.inputs()[0], json.loads(request.parameters())["manner"]
        seen = {{"is_cpu": given.is_cpu(), "batch": batch, "kind": self.kind}}
        if manner == "call":
            gpu = pb_utils.PreferredMemory(pb_utils.TRITONSERVER_MEMORY_GPU, 0)
            inputs = [pb_utils.Tensor.from_dlpack(name, given) for name in "ab"]
            call = pb_utils.InferenceRequest("", 0, inputs, ["sum"], "pair", preferred_memory=gpu)
            [made] = call.exec().output_tensors()
            seen["made_on_cpu"] = made.is_cpu()
        elif manner == "pending":
            self.own.fill(library.BYTE)
            made = self.own
        else:
            made = library.ByDlpack((1, 3))
            if given.is_cpu():
                made.write(given.as_numpy())
            else:
                library.copy(made.address, pillion._foreign.adopt(given, None).address, made.size)
            made = made.__dlpack__(stream=0) if manner == "capsule" else made
        output = pb_utils.Tensor.from_dlpack("OUT", made)
        assert not output.is_cpu() and output.shape() == [1, 3]
        seen = pb_utils.Tensor("SEEN", np.array([[json.dumps(seen)]], object))
        return pb_utils.InferenceResponse([output, seen])
"""
CONFIG = """
    backend: "python" max_batch_size: 2
    input { name: "IN" data_type: TYPE_FP32 dims: [ 3 ] }
    output { name: "OUT" data_type: TYPE_FP32 dims: [ 3 ] }
    output { name: "SEEN" data_type: TYPE_STRING dims: [ 1 ] }
    instance_group { kind: KIND_GPU gpus: [ 0 ] }
"""
ON_GPU = 'parameters { key: "FORCE_CPU_ONLY_INPUT_TENSORS" value { string_value: "no" } }'
FULL_BATCHES = "dynamic_batching { max_queue_delay_microseconds: 60000000 }"
CONFIGS = {"host": CONFIG, "gpu": CONFIG + ON_GPU, "batched": CONFIG + ON_GPU + FULL_BATCHES}
X = floats([1, 2, 3])


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("python_on_gpu")
    files = {"pair/1/model.onnx": servers.FIXTURES / "pair.onnx"}
    for name, config in CONFIGS.items():
        files |= {f"{name}/config.pbtxt": config, f"{name}/1/model.py": MODEL}
    repository, variables = repositories.make(folder, files), stand_in_machine(folder / "machine")
    with servers.pillion(repository, environment=variables) as server, Client(server, "grpc") as it:
        yield it


def seen_by(result):
    return json.loads(result.as_numpy("SEEN").item())


@pytest.mark.parametrize("model", ["host", "gpu"])
@pytest.mark.parametrize(
    "manner, expected",
    [
        ("copy", X),
        ("capsule", X),
        ("call", 2 * X),
        ("pending", np.frombuffer(b"\x3c" * 12, np.float32)[None]),
    ],
)
def test_tensors_on_a_gpu_come_and_go(client, model, manner, expected):
    result = client.infer(model, {"IN": X}, parameters={"manner": manner})
    assert_same(result.as_numpy("OUT"), expected)
    seen = {"is_cpu": model == "host", "batch": 1, "kind": "GPU"}
    assert seen_by(result) == seen | ({"made_on_cpu": False} if manner == "call" else {})


def test_each_request_of_a_batch_gets_its_own_rows(client):
    rows = [X, -X]
    waits = [client.submit("batched", {"IN": x}, parameters={"manner": "copy"}) for x in rows]
    for wait, x in zip(waits, rows, strict=True):
        result = wait()
        assert_same(result.as_numpy("OUT"), x)
        assert seen_by(result) == {"is_cpu": False, "batch": 2, "kind": "GPU"}


def test_the_config_names_its_gpus(client):
    [group] = client.config("host")["instance_group"]
    assert (group["kind"], group["count"], group["gpus"]) == ("KIND_GPU", 1, [0])
