"""A Triton repository of models for engines, which the Triton here has no backend for."""

import json
import os
import subprocess

import numpy as np
import pytest
import repositories
import servers
from clients import Client, assert_same, floats, header
from differences import INVALID, NOT_FOUND
from servers import FIXTURES
from stand_ins import stand_in_machine

DOUBLE = FIXTURES / "double.onnx"
X = floats([1, 2, 3])
RESHAPED = """
    max_batch_size: 4
    input { name: "x" data_type: TYPE_FP32 dims: [ 18 ] reshape { shape: [ 2, 3, 3 ] } }
    output { name: "y" data_type: TYPE_FP32 dims: [ 12 ] reshape { shape: [ 3, 2, 2 ] } }
"""
WARMED = """
    max_batch_size: 4
    model_warmup {
        name: "first" batch_size: 2
        inputs { key: "ids" value { data_type: TYPE_INT64 dims: [ 1 ] input_data_file: "ids" } }
    }
"""
SCALED = """(float[N,3] x, float k) => (float[N,3] y, float top) {
    y = Mul(x, k)
    top = ReduceMax<keepdims=0>(y)
}"""
SCALARS = """
    input { name: "x" data_type: TYPE_FP32 dims: [ -1, 3 ] }
    input { name: "k" data_type: TYPE_FP32 dims: [ 1 ] }
    output { name: "y" data_type: TYPE_FP32 dims: [ -1, 3 ] }
    output { name: "top" data_type: TYPE_FP32 dims: [ 1, 1 ] }
"""
COLUMNS = """
    max_batch_size: 4
    input { name: "x" data_type: TYPE_FP32 dims: [ 1 ] }
    output { name: "y" data_type: TYPE_FP32 dims: [ 1 ] }
"""
TWICE_NEGATED = """
    platform: "ensemble"
    ensemble_scheduling { step [
        { model_name: "flat" input_map { key: "x" value: "x" } output_map { key: "y" value: "z" } },
        { model_name: "flat" input_map { key: "x" value: "z" } output_map { key: "y" value: "y" } }
    ] }
"""
CALLS_FLAT = """
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        return [pb_utils.InferenceRequest("", 0, it.inputs(), [], "flat").exec() for it in requests]
"""
FILES = {
    "calls_flat/config.pbtxt": 'backend: "python" ' + COLUMNS,
    "calls_flat/1/model.py": CALLS_FLAT,
    "flat/1/model.onnx": "(float[N] x) => (float[N] y) { y = Neg(x) }",
    "twice_flat/config.pbtxt": COLUMNS + TWICE_NEGATED,
    "scalars/config.pbtxt": SCALARS,
    "scalars/1/model.onnx": SCALED,
    "bare_scalars/1/model.onnx": SCALED,
    "long_scalar/config.pbtxt": 'input { name: "k" data_type: TYPE_FP32 dims: [ 2 ] }',
    "long_scalar/1/model.onnx": SCALED,
    "bare/1/model.onnx": FIXTURES / "pair.onnx",
    "conv/1/model.onnx": FIXTURES / "conv.onnx",
    "reshaped/config.pbtxt": RESHAPED,
    "reshaped/1/model.onnx": FIXTURES / "conv.onnx",
    "both/config.pbtxt": 'default_model_filename: "net.onnx" version_policy { all {} }',
    "both/1/net.onnx": FIXTURES / "echo.onnx",
    "both/2/net.onnx": DOUBLE,
    "cached/config.pbtxt": "response_cache { enable: true } instance_group { count: 2 }",
    "cached/1/model.onnx": DOUBLE,
    "warm/config.pbtxt": WARMED,
    "warm/1/model.onnx": FIXTURES / "shifted_lookup.onnx",
    "warm/warmup/ids": "\1" + "\0" * 7,
    # Its warm-up's id is beyond the table, so the refusal shows that warm-ups run.
    "cold/config.pbtxt": WARMED,
    "cold/1/model.onnx": FIXTURES / "shifted_lookup.onnx",
    "cold/warmup/ids": "\0\1" + "\0" * 6,
    "mistyped/config.pbtxt": 'input { name: "x" data_type: TYPE_INT32 dims: [ -1, -1 ] }',
    "mistyped/1/model.onnx": DOUBLE,
    "lacking/config.pbtxt": 'platform: "tensorrt_plan" model_operations {}',
    "lacking/1/model.plan": "",
}
REFUSED = {
    "cold": ["model_warmup"],
    "long_scalar": ["float32 [2]", "float32 []"],
    "mistyped": ["int32", "float32"],
    "lacking": ["TensorRT", "`model_operations`"],
}


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    folder = tmp_path_factory.mktemp("engines")
    (folder / "pillion.toml").write_text('response_cache = "1 MiB"')
    config = f"--config={folder}/pillion.toml"
    with servers.pillion(repositories.make(folder, FILES), config) as server:
        yield server


@pytest.fixture
def client(gateway, protocol):
    with Client(gateway, protocol) as client:
        yield client


def test_a_model_with_no_configuration_describes_itself(client):
    config = client.config("bare")
    assert config["max_batch_size"] == 32
    dims = {it["name"]: list(map(int, it["dims"])) for it in config["input"] + config["output"]}
    assert dims == {"a": [3], "b": [3], "sum": [3], "mixed": [2]}
    assert_same(client.infer("bare", {"a": X, "b": X}).as_numpy("sum"), 2 * X)


def shapes(client, model):
    found = client.get_model_metadata(model)
    return {it["name"]: list(map(int, it["shape"])) for it in found["inputs"] + found["outputs"]}


def test_a_tensor_of_one_axis_gets_a_second(gateway, client):
    assert shapes(client, "flat") == {"x": [-1, 1], "y": [-1, 1]}
    [x] = client.config("flat")["input"]
    assert (list(map(int, x["dims"])), x["reshape"]) == ([1], {"shape": []})
    assert_same(client.infer("flat", {"x": X.T}).as_numpy("y"), -X.T)
    assert_same(client.infer("twice_flat", {"x": X.T}).as_numpy("y"), X.T)
    assert_same(client.infer("calls_flat", {"x": X.T}).as_numpy("y"), -X.T)
    # Native clients have the file's own shapes.
    assert "float32 [-1] is missing" in gateway.run("infer", "flat").stderr


@pytest.mark.parametrize("model, top", [("scalars", [1, 1]), ("bare_scalars", [1])])
def test_a_scalar_has_dims_of_one(client, model, top):
    assert shapes(client, model) == {"x": [-1, 3], "k": [1], "y": [-1, 3], "top": top}
    result = client.infer(model, {"x": X, "k": floats(5)})
    assert_same(result.as_numpy("y"), 5 * X)
    assert_same(result.as_numpy("top"), np.full(top, 15, np.float32))
    with client.refused(INVALID, "[1]"):
        client.infer(model, {"x": X, "k": floats(5, 6)})


def test_reshape(client):
    x = np.arange(36, dtype=np.float32).reshape(2, 2, 3, 3)
    expected = client.infer("conv", {"x": x}).as_numpy("y").reshape(2, 12)
    assert_same(client.infer("reshaped", {"x": x.reshape(2, 18)}).as_numpy("y"), expected)
    with client.refused(INVALID):
        client.infer("reshaped", {"x": x})


def test_versions(client):
    for asked, version, expected in ("", "2", 2 * X), ("2", "2", 2 * X), ("1", "1", X):
        result = client.infer("both", {"x": X}, model_version=asked)
        assert header(result)["model_version"] == version
        assert_same(result.as_numpy("y"), expected)


def test_cache_and_instances(gateway, client):
    before, x = client.counts("cached"), X * len(client.protocol) + ord(client.protocol[0])
    for _ in range(3):
        assert_same(client.infer("cached", {"x": x}).as_numpy("y"), 2 * x)
    assert list(client.counts("cached") - before) == [1, 1, 3]
    models = json.loads(gateway.run("status", "--json").stdout)["models"]
    assert [it["instances"] for it in models if it["name"] == "cached"] == [2]


def test_only_refused_models_are_missing_and_each_has_its_reasons(client):
    unready = {it["name"]: it["reason"] for it in client.index() if it["state"] != "READY"}
    assert unready.keys() == REFUSED.keys(), unready
    for name, reasons in REFUSED.items():
        assert all(reason in unready[name] for reason in reasons), unready[name]
        with client.refused(INVALID, reasons[0]):
            client.load_model(name)
        with client.refused(NOT_FOUND, reasons[0]):
            client.infer(name, {"x": X})
    assert client.is_server_ready()


def test_compile_takes_only_the_models_that_engines_run(tmp_path):
    files = {"pair/1/model.onnx": FIXTURES / "pair.onnx", "script/1/model.py": "raise SystemExit"}
    command = [servers.PILLION, "compile", repositories.make(tmp_path, files), "--cache-dir=cache"]
    variables = {**os.environ, **stand_in_machine(tmp_path / "machine")}
    report = subprocess.check_output(command, cwd=tmp_path, env=variables, text=True)
    assert "pair" in report and "script" not in report
    assert any(file.is_file() for file in (tmp_path / "cache").rglob("*"))
