"""The parameters and files of AMD Inference Server's workers."""

import json
import math
import subprocess

import pytest
import repositories
import servers
from clients import fetch
from servers import FIXTURES, MIGRAPHX_RUN, ROOT

DOUBLE = str(FIXTURES / "double.onnx")


@pytest.fixture
def gateway():
    with servers.pillion(f"--worker-folder={FIXTURES}") as server:
        yield server


def load(server, worker="migraphx", **parameters):
    status, _, body = fetch(server, f"/v2/workers/{worker}/load", parameters)
    return status, body.decode()


def instances(server):
    models = json.loads(server.run("status", "--json").stdout)["models"]
    return {model["name"]: model["instances"] for model in models}


def test_equal_loads_get_one_endpoint(gateway):
    assert load(gateway, model=DOUBLE) == load(gateway, model=DOUBLE) == (200, "migraphx")
    assert load(gateway, model=DOUBLE, batch=2, pad_batch=False) == (200, "migraphx-0")
    assert instances(gateway) == {"migraphx": 1, "migraphx-0": 1}
    assert load(gateway, model=DOUBLE, share=False) == (200, "migraphx")
    assert instances(gateway) == {"migraphx": 2, "migraphx-0": 1}
    for left in {"migraphx": 1, "migraphx-0": 1}, {"migraphx-0": 1}:
        assert fetch(gateway, "/v2/workers/migraphx/unload", {})[0] == 200
        assert instances(gateway) == left


def test_refusals_say_why_and_leave_no_endpoint(gateway):
    for worker, parameters, words in [
        ("tfzendnn", {"model": DOUBLE}, "provider"),
        ("xmodel", {}, "no FPGA worker"),
        ("migraphx", {}, "needs `model`"),
        ("migraphx", {"model": DOUBLE, "bacth": 2}, "bacth"),
        ("migraphx", {"model": DOUBLE, "batch": -1}, "max_batch"),
        ("migraphx", {"model": f"{DOUBLE}.missing"}, "missing"),
    ]:
        status, message = load(gateway, worker, **parameters)
        assert status == 400 and words in message, message
    assert instances(gateway) == {}


def test_a_saved_program_serves_fewer_rows_than_it_was_compiled_for(tmp_path):
    saved = tmp_path / "pair_b4.mxr"
    save = [ROOT / ".venv/bin/python", ROOT / "tests/python/save_mxr.py"]
    subprocess.run([MIGRAPHX_RUN, *save, FIXTURES / "pair.onnx", saved, "4", "ref"], check=True)
    repository = repositories.make(
        tmp_path, {"saved/1/model.mxr": saved, "saved/config.pbtxt": "max_batch_size: 4"}
    )

    def first_output(server, model, shape):
        tensor = {"datatype": "FP32", "shape": shape, "data": list(range(math.prod(shape)))}
        request = {"inputs": [{"name": name, **tensor} for name in "ab"]}
        answer = json.loads(fetch(server, f"/v2/models/{model}/infer", request)[2])
        assert "outputs" in answer, answer
        return answer["outputs"][0]["shape"], answer["outputs"][0]["data"]

    flags = "--engine=migraphx-ref", f"--worker-folder={tmp_path}"
    with servers.pillion(repository, *flags, prefix=[MIGRAPHX_RUN]) as server:
        assert load(server, model=str(tmp_path / "pair.onnx"), batch=4) == (200, "migraphx")
        assert first_output(server, "migraphx", [3]) == ([3], [0, 2, 4])
        assert first_output(server, "saved", [2, 3]) == ([2, 3], [0, 2, 4, 6, 8, 10])
