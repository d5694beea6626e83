"""Two model.py steps around an ONNX model. The Triton here has no backend for ONNX."""

import pytest
import repositories
import servers
from clients import Client, strings
from differences import INTERNAL


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    onnx = {"double/1/model.onnx": "double"}
    repository = repositories.copy("triton/ensemble", tmp_path_factory.mktemp("ensemble"), onnx)
    with servers.pillion(repository) as server:
        yield server


def test_ensemble(gateway, protocol):
    with Client(gateway, protocol) as client:
        with client.refused(INTERNAL):
            client.infer("sentence", {"QUESTION": strings(["not three numbers"])})
        before = client.counts("double")
        result = client.infer("sentence", {"QUESTION": strings(["1 2 3"], ["0.5 -4 50"])})
        assert result.as_numpy("ANSWER").tolist() == [[b"2 4 6"], [b"1 -8 100"]]
        assert list(client.counts("double") - before) == [2, 1, 1]
