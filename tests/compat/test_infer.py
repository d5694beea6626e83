"""Good requests, in each way that tritonclient can send them."""

import asyncio
import gzip
import json
import zlib

import numpy as np
import pytest
import tritonclient.grpc.aio
import tritonclient.http.aio
from clients import PATIENCE, assert_same, fetch, floats, header, ints, strings
from tritonclient.grpc import service_pb2
from tritonclient.utils import triton_to_np_dtype

A = floats([1, 2, 3, 4.5], [-1, 0, 1e6, 0.25])
B = floats([1, 1, 1, 0.5], [8, 7, 6, 5])


def extremes(datatype):
    dtype = triton_to_np_dtype(datatype)
    if datatype.startswith("FP"):
        return np.array([np.finfo(dtype).max, -0.1, np.finfo(dtype).tiny], dtype)
    return np.array([np.iinfo(dtype).min, 1, np.iinfo(dtype).max], dtype)


NUMBERS = [f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)] + ["FP32", "FP64"]
SAMPLES = {datatype: extremes(datatype) for datatype in NUMBERS}
SAMPLES |= {"BOOL": np.array([True, False]), "BYTES": strings(b"plain", b"", 'é"\n'.encode())}
EVERY_TYPE = {f"IN_{datatype}": array for datatype, array in SAMPLES.items()}


def assert_every_type(result):
    for datatype, array in SAMPLES.items():
        found = result.as_numpy(f"OUT_{datatype}")
        if datatype == "BYTES":
            found = strings(*(x.encode() if isinstance(x, str) else x for x in found))
        assert_same(found, array)


def test_infer(client):
    result = client.infer("add_sub", {"B": B, "A": A}, request_id="request 1")
    assert_same(result.as_numpy("SUM"), A + B)
    assert_same(result.as_numpy("DIFFERENCE"), A - B)
    expected = {"id": "request 1", "model_name": "add_sub", "model_version": "1"}
    assert header(result).items() >= expected.items()


def test_only_the_outputs_asked_for_come_back(client):
    result = client.infer("add_sub", {"A": A, "B": B}, outputs=[client.output("DIFFERENCE")])
    assert [output["name"] for output in header(result)["outputs"]] == ["DIFFERENCE"]
    assert_same(result.as_numpy("DIFFERENCE"), A - B)
    assert not header(result).get("id")


def test_async(client):
    waits = [client.submit("add_sub", {"A": A + n, "B": B}, request_id=str(n)) for n in range(8)]
    for n, wait in enumerate(waits):
        result = wait()
        assert header(result)["id"] == str(n)
        assert_same(result.as_numpy("SUM"), A + n + B)


def test_aio(server, client):
    library = {"http": tritonclient.http.aio, "grpc": tritonclient.grpc.aio}[client.protocol]

    async def run():
        async with library.InferenceServerClient(server.address(client.protocol)) as aio:
            assert await aio.is_model_ready("add_sub")
            calls = (aio.infer("add_sub", client.inputs(A=A + n, B=B)) for n in range(8))
            return await asyncio.wait_for(asyncio.gather(*calls), PATIENCE)

    for n, result in enumerate(asyncio.run(run())):
        assert_same(result.as_numpy("SUM"), A + n + B)


def test_every_type(client):
    assert_every_type(client.infer("types", EVERY_TYPE))


@pytest.mark.parametrize("mixed", [False, True])
def test_every_type_as_json(http, mixed):
    inputs = http.inputs(**EVERY_TYPE)
    for at, tensor in enumerate(inputs):
        tensor.set_data_from_numpy(EVERY_TYPE[tensor.name()], binary_data=mixed and at % 2 == 0)
    binary = {f"OUT_{datatype}": mixed and at % 2 == 1 for at, datatype in enumerate(SAMPLES)}
    outputs = [http.output(name, binary_data=way) for name, way in binary.items()]
    result = http.infer("types", inputs, outputs=outputs)
    assert_every_type(result)
    assert {o["name"]: "data" not in o for o in header(result)["outputs"]} == binary


def test_typed_contents_get_a_raw_answer(grpc):
    fields = {"BOOL": "bool", "INT64": "int64", "UINT64": "uint64", "BYTES": "bytes"}
    fields |= {"FP32": "fp32", "FP64": "fp64"}
    request = service_pb2.ModelInferRequest(model_name="types")
    for datatype, array in SAMPLES.items():
        field = fields.get(datatype, "uint" if datatype.startswith("U") else "int")
        contents = {f"{field}_contents": array.tolist()}
        request.inputs.add(
            name=f"IN_{datatype}", datatype=datatype, shape=array.shape, contents=contents
        )
    response = grpc.real._client_stub.ModelInfer(request, timeout=PATIENCE)
    assert len(response.raw_output_contents) == len(SAMPLES)
    assert_every_type(grpc.library.InferResult(response))


@pytest.mark.parametrize(
    "model, array",
    [
        ("half", extremes("FP16")),
        ("text", strings(b"\xff\0a", b"", b"x" * 70000)),
        ("echo", floats([np.nan, np.inf, -np.inf])),
        ("echo", np.arange(5 << 18, dtype=np.float32).reshape(5, -1)),
    ],
    ids=["fp16", "bytes", "not-finite", "5-MiB"],
)
def test_binary_tensor(client, model, array):
    assert_same(client.infer(model, {"IN": array}).as_numpy("OUT"), array)


def test_empty_tensor(client):
    result = client.infer("echo", {"IN": np.zeros((0, 2), np.float32)})
    assert result.as_numpy("OUT").shape == (0, 2)


def test_bf16(client):
    values = floats(1.5, -2, 2.0**100)
    tensor = client.library.InferInput("IN", [3], "BF16").set_data_from_numpy(values)
    result = client.infer("bfloat", [tensor])
    assert header(result)["outputs"][0]["datatype"] == "BF16"
    assert_same(result.as_numpy("OUT"), values)


@pytest.mark.parametrize("last", [4, float("inf")])
def test_nested_json_comes_back_flat(server, last):
    tensor = {"name": "IN", "datatype": "FP32", "shape": [2, 2], "data": [[1, 2.5], [3, last]]}
    status, headers, body = fetch(server, "/v2/models/echo/infer", {"inputs": [tensor]})
    assert (status, headers["Content-Type"]) == (200, "application/json")
    assert "Inference-Header-Content-Length" not in headers
    outputs = [{**tensor, "name": "OUT", "data": [1, 2.5, 3, last]}]
    assert json.loads(body) == {"model_name": "echo", "model_version": "1", "outputs": outputs}


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_compression(client, algorithm):
    ways = {"http": ["request_", "response_"], "grpc": [""]}[client.protocol]
    options = {f"{way}compression_algorithm": algorithm for way in ways}
    array = np.ones((100, 100), np.float32)
    assert_same(client.infer("echo", {"IN": array}, **options).as_numpy("OUT"), array)


@pytest.mark.parametrize(
    "accepted, chosen",
    [("gzip", "gzip"), ("gzip;q=0.1, deflate;q=0.9", "deflate"), ("br", None)],
)
def test_the_answer_is_compressed_as_asked(server, accepted, chosen):
    tensor = {"name": "IN", "datatype": "FP32", "shape": [1, 1000], "data": [1] * 1000}
    asked = {"Accept-Encoding": accepted}
    _, headers, body = fetch(server, "/v2/models/echo/infer", {"inputs": [tensor]}, asked)
    assert headers["Content-Encoding"] == chosen
    decompress = {"gzip": gzip.decompress, "deflate": zlib.decompress, None: bytes}[chosen]
    assert json.loads(decompress(body))["outputs"][0]["data"] == tensor["data"]


SCORES = floats([0.125, 0.75, -2, 0.5], [3, 2, 1, 12345678])


@pytest.mark.parametrize(
    "model, array, count, classes",
    [
        (
            "scores",
            SCORES,
            2,
            [[b"0.750000:1:dog", b"0.500000:3"], [b"12345678.000000:3", b"3.000000:0:cat"]],
        ),
        (
            "scores",
            SCORES[:1],
            9,
            [[b"0.750000:1:dog", b"0.500000:3", b"0.125000:0:cat", b"-2.000000:2:sea lion"]],
        ),
        ("echo", SCORES, 2, [b"12345678.000000:7", b"3.000000:4"]),
        ("latest", ints(1), 1, [b"11:0"]),
    ],
    ids=["labels", "more-than-there-are", "no-batch-axis", "integers"],
)
def test_classification(client, model, array, count, classes):
    result = client.infer(model, {"IN": array}, outputs=[client.output("OUT", class_count=count)])
    assert result.as_numpy("OUT").tolist() == classes


@pytest.mark.parametrize(
    "model, asked, served",
    [("latest", "", 10), ("latest", "10", 10), ("specific", "", 3), ("specific", "1", 1)],
)
def test_versions(client, model, asked, served):
    result = client.infer(model, {"IN": ints(100)}, model_version=asked)
    assert (header(result)["model_name"], header(result)["model_version"]) == (model, str(served))
    assert_same(result.as_numpy("OUT"), ints(100 + served))


def test_reshape(client):
    result = client.infer("reshape", {"IN": floats([1, 2, 3, 4, 5, 6], [0, 0, 0, 1, 1, 1])})
    assert_same(result.as_numpy("COLUMNS"), floats([[5], [7], [9]], [[1], [1], [1]]))
    assert_same(result.as_numpy("TOTAL"), floats([21], [3]))


def test_ensemble(client):
    result = client.infer("twice", {"X": A, "Y": B})
    assert_same(result.as_numpy("TWICE_X"), 2 * A)
    assert_same(result.as_numpy("TWICE_Y"), 2 * B)


def test_parameters_that_a_model_has_no_use_for(client):
    result = client.infer("echo", {"IN": A}, priority=99, parameters={"colour": "red", "n": 1})
    assert_same(result.as_numpy("OUT"), A)
