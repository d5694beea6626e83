"""The real client of AMD Inference Server."""

import pytest
import repositories
import servers
from clients import run_user

ONNX = {"mix/1/mix.onnx": "pair", "chain/1/first.onnx": "double", "chain/1/second.onnx": "double"}


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    repository = repositories.copy("amd", tmp_path_factory.mktemp("amd"), ONNX)
    with servers.pillion(repository, f"--worker-folder={servers.FIXTURES}") as server:
        yield server


@pytest.mark.parametrize("case", ["worker", "repository"])
def test_amdinfer(gateway, case, protocol):
    run_user("amdinfer", case, protocol, gateway.address(protocol))
