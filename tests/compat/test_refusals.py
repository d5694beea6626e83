"""The status of each kind of bad request."""

import json

import numpy as np
import pytest
from clients import fetch, floats, ints, strings
from differences import (
    INTERNAL,
    INVALID,
    MALFORMED_JSON,
    MODEL_SAYS_NOT_FOUND,
    MODEL_SAYS_UNAVAILABLE,
    NOT_FOUND,
    UNSUPPORTED,
)

ROW = floats([1, 2, 3, 4])
REQUESTS = {
    "unknown model": ("unknown", {"IN": ROW}, NOT_FOUND),
    "wrong name": ("scores", {"OTHER": ROW}, INVALID),
    "wrong type": ("scores", {"IN": ROW.astype(np.int32)}, INVALID),
    "wrong shape": ("scores", {"IN": ROW[:, :3]}, INVALID),
    "no batch axis": ("scores", {"IN": ROW[0]}, INVALID),
    "beyond max_batch_size": ("scores", {"IN": ROW.repeat(5, 0)}, INVALID),
    "ensemble beyond max_batch_size": ("twice", dict.fromkeys("XY", ROW.repeat(5, 0)), INVALID),
    "unequal batches": ("add_sub", {"A": ROW, "B": ROW.repeat(2, 0)}, INVALID),
    "missing input": ("add_sub", {"A": ROW}, INVALID),
    "extra input": ("scores", {"IN": ROW, "OTHER": ROW}, INVALID),
    "the shape after reshape": ("reshape", {"IN": np.ones((1, 2, 3), np.float32)}, INVALID),
    "decoupled with no stream": ("count", {"IN": ints(1)}, UNSUPPORTED),
    "model raises": ("fails", {"IN": strings("raise")}, INTERNAL),
    "model gives an error": ("fails", {"IN": strings("error")}, INTERNAL),
    "model says invalid": ("fails", {"IN": strings("INVALID_ARG")}, INVALID),
    "model says not found": ("fails", {"IN": strings("NOT_FOUND")}, MODEL_SAYS_NOT_FOUND),
    "model says unavailable": ("fails", {"IN": strings("UNAVAILABLE")}, MODEL_SAYS_UNAVAILABLE),
}


@pytest.mark.parametrize("case", REQUESTS)
def test_request(server, client, case):
    model, arrays, status = REQUESTS[case]
    with client.refused(status[server.name] if isinstance(status, dict) else status):
        client.infer(model, arrays)


@pytest.mark.parametrize("model, version", [("latest", "2"), ("specific", "4"), ("latest", "7")])
def test_version_that_is_not_served(client, model, version):
    with client.refused(NOT_FOUND):
        client.infer(model, {"IN": ints(1)}, model_version=version)


def test_unknown_output(client):
    with client.refused(INVALID):
        client.infer("scores", {"IN": ROW}, outputs=[client.output("OTHER")])


def test_input_given_twice(client):
    with client.refused(INVALID):
        client.infer("scores", client.inputs(IN=ROW) * 2)


@pytest.mark.parametrize(
    "model, array, shape",
    [("echo", ROW, [1, 3]), ("echo", ROW, [1, 5]), ("text", strings("a"), [2])],
)
def test_size_that_is_not_the_shapes(client, model, array, shape):
    (tensor,) = client.inputs(IN=array)
    with client.refused(INVALID):
        client.infer(model, [tensor.set_shape(shape)])


def test_fp16_cannot_come_back_as_json(http):
    with http.refused(INVALID):
        outputs = [http.output("OUT", binary_data=False)]
        http.infer("half", {"IN": np.ones(1, np.float16)}, outputs=outputs)


def request(**changes):
    tensor = {"name": "IN", "datatype": "FP32", "shape": [1, 2], "data": [1, 2], **changes}
    return {"inputs": [{key: value for key, value in tensor.items() if value is not None}]}


def refusal(server, model, body, headers=None):
    status, _, answer = fetch(server, f"/v2/models/{model}/infer", body, headers)
    assert json.loads(answer)["error"]
    return status


MALFORMED = {
    "cut short": b'{"inputs": [',
    "a list": b"[]",
    "no inputs": {},
    "no shape": request(shape=None),
    "negative size": request(shape=[-1, 2]),
    "too few numbers": request(data=[1]),
    "too many numbers": request(data=[1, 2, 3]),
    "text for numbers": request(data=["a", "b"]),
    "negative priority": {**request(), "parameters": {"priority": -1}},
}


@pytest.mark.parametrize("case", MALFORMED)
def test_malformed_json(server, case):
    assert refusal(server, "echo", MALFORMED[case]) == MALFORMED_JSON[server.name].http


@pytest.mark.parametrize(
    "model, body",
    [
        ("echo", request(datatype="FP31")),
        ("echo", request(data=None)),
        ("half", request(datatype="FP16", shape=[2])),
        ("bfloat", request(datatype="BF16", shape=[2])),
    ],
    ids=["unknown type", "no data", "fp16", "bf16"],
)
def test_invalid_json_tensor(server, model, body):
    assert refusal(server, model, body) == 400


@pytest.mark.parametrize("size, header_excess", [(4, 0), (12, 0), (8, 99)])
def test_binary_body_of_the_wrong_length(server, size, header_excess):
    text = json.dumps(request(data=None, parameters={"binary_data_size": 8})).encode()
    headers = {"Inference-Header-Content-Length": len(text) + header_excess}
    assert refusal(server, "echo", text + bytes(size), headers) == 400


@pytest.mark.parametrize("encoding, status", [("gzip", 400), ("br", 501)])
def test_body_that_cannot_be_decompressed(server, encoding, status):
    assert refusal(server, "echo", request(), {"Content-Encoding": encoding}) == status


UNCHECKED = {
    "shape overflows": ("echo", request(shape=[2**62, 4], data=[])),
    "integer overflows": ("latest", request(datatype="INT32", shape=[1], data=[2**32 + 1])),
    "classes of text": (
        "text",
        {
            **request(datatype="BYTES", shape=[1], data=["a"]),
            "outputs": [{"name": "OUT", "parameters": {"classification": 1}}],
        },
    ),
}


@pytest.mark.parametrize("case", UNCHECKED)
def test_what_triton_does_not_check(server, case):
    if server.name == "triton":
        pytest.skip("Triton 2.51 crashes, or wraps the number around")
    assert refusal(server, *UNCHECKED[case]) == 400
