"""A request's parameters reach a model.py, as they do in Triton."""

import json

import pytest
import repositories
import servers
from clients import Client, ints

MODEL = """
import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            told = pb_utils.Tensor("OUT", np.array([request.parameters()], object))
            final = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
            request.get_response_sender().send(pb_utils.InferenceResponse([told]), flags=final)
"""
CONFIG = """
    backend: "python"
    model_transaction_policy { decoupled: true }
    input { name: "IN" data_type: TYPE_INT32 dims: [ 1 ] }
    output { name: "OUT" data_type: TYPE_STRING dims: [ 1 ] }
"""


@pytest.mark.parametrize("start", [servers.triton, servers.pillion])
def test_each_request_of_a_stream_has_its_own(tmp_path, start):
    repository = repositories.make(
        tmp_path, {"tell/config.pbtxt": CONFIG, "tell/1/model.py": MODEL}
    )
    with start(repository) as server, Client(server, "grpc") as client, client.stream() as answers:
        for own in {"colour": "red", "n": -1, "on": True}, {}:
            inputs = client.inputs(IN=ints(1))
            client.real.async_stream_infer("tell", inputs, priority=1, parameters=own)
            assert json.loads(answers.result().as_numpy("OUT")[0]) == own
