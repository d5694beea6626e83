"""Hides the few ways in which tritonclient's HTTP and gRPC halves differ."""

import contextlib
import http.client
import json
import queue
import subprocess
import time

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from google.protobuf.json_format import MessageToDict
from servers import ROOT
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

PATIENCE = 60
LIBRARIES = {"http": tritonclient.http, "grpc": tritonclient.grpc}


class Client:
    """Any method that is not here is tritonclient's own, with a gRPC answer turned into a dict."""

    def __init__(self, server, protocol, **options):
        self.protocol = protocol
        self.library = LIBRARIES[protocol]
        options |= {"concurrency": 8} if protocol == "http" else {}
        self.real = self.library.InferenceServerClient(server.address(protocol), **options)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.real.close()

    def __getattr__(self, method):
        def call(*arguments, **options):
            answer = getattr(self.real, method)(*arguments, **options)
            return as_dict(answer) if hasattr(answer, "DESCRIPTOR") else answer

        return call

    def inputs(self, **arrays):
        return [
            self.library.InferInput(
                name, list(array.shape), np_to_triton_dtype(array.dtype)
            ).set_data_from_numpy(array)
            for name, array in arrays.items()
        ]

    def output(self, name, **options):
        return self.library.InferRequestedOutput(name, **options)

    def infer(self, model, inputs, **options):
        inputs = self.inputs(**inputs) if isinstance(inputs, dict) else inputs
        patience = {"client_timeout": PATIENCE} if self.protocol == "grpc" else {}
        return self.real.infer(model, inputs, **options, **patience)

    def submit(self, model, inputs, **options):
        """Sends with `async_infer`, and gives a function that waits for the result."""
        inputs = self.inputs(**inputs) if isinstance(inputs, dict) else inputs
        if self.protocol == "http":
            return self.real.async_infer(model, inputs, **options).get_result
        answers = Answers()
        self.real.async_infer(model, inputs, answers.put, **options)
        return answers.result

    @contextlib.contextmanager
    def stream(self):
        answers = Answers()
        self.real.start_stream(answers.put, stream_timeout=PATIENCE)
        try:
            yield answers
        finally:
            self.real.stop_stream()

    def config(self, model):
        config = self.get_model_config(model)
        return config["config"] if self.protocol == "grpc" else config

    def index(self):
        index = self.get_model_repository_index()
        return index["models"] if self.protocol == "grpc" else index

    def regions(self, name=""):
        regions = self.get_system_shared_memory_status(name)
        regions = regions["regions"].values() if self.protocol == "grpc" else regions
        return {r["name"]: (r["key"], int(r["offset"]), int(r["byte_size"])) for r in regions}

    def counts(self, model):
        """Its rows, its batches, and its requests that succeeded."""
        (stats,) = self.get_inference_statistics(model)["model_stats"]
        requests = stats["inference_stats"]["success"]["count"]
        return np.array([stats["inference_count"], stats["execution_count"], requests], int)

    @contextlib.contextmanager
    def refused(self, status, words=""):
        with pytest.raises(InferenceServerException) as caught:
            yield
        expected = str(status.http) if self.protocol == "http" else f"StatusCode.{status.grpc}"
        assert caught.value.status() == expected, caught.value
        assert caught.value.message() and words in caught.value.message(), caught.value


class Answers:
    """What a gRPC callback has been given."""

    def __init__(self):
        self.queue = queue.SimpleQueue()

    def put(self, result, error):
        self.queue.put(error or result)

    def result(self):
        answer = self.queue.get(timeout=PATIENCE)
        if isinstance(answer, Exception):
            raise answer
        return answer


def as_dict(message):
    """With defaults, as over HTTP. 64-bit integers are strings here."""
    return MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )


def header(result):
    """A result without its tensors' data."""
    response = result.get_response()
    return response if isinstance(response, dict) else as_dict(response)


def fetch(server, path, body=None, headers=None):
    """The status, headers and body of one bare HTTP request."""
    if isinstance(body, dict):
        body = json.dumps(body).encode()
    with contextlib.closing(http.client.HTTPConnection(server.http, timeout=PATIENCE)) as link:
        link.request("GET" if body is None else "POST", path, body, headers or {})
        response = link.getresponse()
        return response.status, response.headers, response.read()


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def eventually(holds):
    deadline = time.monotonic() + PATIENCE
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def floats(*values):
    return np.array(values, np.float32)


def ints(*values):
    return np.array(values, np.int32)


def strings(*values):
    return np.array(values, object)


def run_user(package, *arguments):
    """Runs PACKAGE_user.py, in the environment that has that package."""
    command = [
        ROOT / f".cache/compat/{package}/bin/python",
        ROOT / f"tests/compat/{package}_user.py",
    ]
    subprocess.run([*command, *arguments], check=True, timeout=PATIENCE)
