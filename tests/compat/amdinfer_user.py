"""Uses AMD Inference Server's client, in its own Python: amdinfer_user.py CASE PROTOCOL ADDRESS"""

import sys
from pathlib import Path

import amdinfer
import numpy as np

CONV = Path(__file__).resolve().parents[2] / ".cache/fixtures/conv.onnx"


def request(**arrays):
    """It keeps only pointers to the arrays, which the caller must keep alive."""
    made = amdinfer.InferenceRequest()
    made.id = "mine"
    for name, array in arrays.items():
        tensor = amdinfer.InferenceRequestInput()
        tensor.name, tensor.datatype, tensor.shape = name, amdinfer.DataType.FP32, [array.size]
        tensor.setFp32Data(array)
        made.addInputTensor(tensor)
    return made


def outputs(response):
    assert not response.isError(), response.getError()
    assert response.id == "mine"
    return [(list(output.shape), output.getFp32Data().tolist()) for output in response.getOutputs()]


def convolved(sample):
    windows = np.lib.stride_tricks.sliding_window_view(sample.reshape(2, 3, 3), (2, 2), (1, 2))
    expected = np.einsum("cyxij,ocij->oyx", windows, np.arange(24).reshape(3, 2, 2, 2))
    return [([3, 2, 2], expected.ravel().tolist())]


def worker(client):
    assert amdinfer.serverHasExtension(client, "migraphx")
    parameters = amdinfer.ParameterMap()
    for name, value in {"model": str(CONV), "batch": 4, "timeout": 10}.items():
        parameters.put(name, value)
    endpoint = client.workerLoad("Migraphx", parameters)
    assert endpoint == "migraphx", endpoint
    amdinfer.waitUntilModelReady(client, endpoint)
    assert endpoint in client.modelList()

    # As in AMD's example, each is flat and not called what the model calls it.
    samples = [np.arange(18, dtype=np.float32) + n for n in range(6)]
    requests = [request(input0=sample) for sample in samples]
    assert outputs(client.modelInfer(endpoint, requests[0])) == convolved(samples[0])
    responses = amdinfer.inferAsyncOrdered(client, endpoint, requests)
    assert [outputs(response) for response in responses] == [convolved(x) for x in samples]

    client.workerUnload(endpoint)
    amdinfer.waitUntilModelNotReady(client, endpoint)
    assert endpoint not in client.modelList()


def repository(client):
    assert {"mix", "chain"} <= set(client.modelList())
    a, b = np.array([1, 2, 3], np.float32), np.array([4, 5, 6], np.float32)
    assert outputs(client.modelInfer("chain", request(input0=a))) == [([3], [4, 8, 12])]

    client.modelUnload("mix")
    amdinfer.waitUntilModelNotReady(client, "mix")
    client.modelLoad("mix")
    amdinfer.waitUntilModelReady(client, "mix")
    assert client.modelMetadata("mix").name == "mix"
    mixed = outputs(client.modelInfer("mix", request(a=a, b=b)))
    assert mixed == [([3], [5, 7, 9]), ([2], [40, -8])], mixed


def main(case, protocol, address):
    http = protocol == "http"
    client = amdinfer.HttpClient(f"http://{address}") if http else amdinfer.GrpcClient(address)
    amdinfer.waitUntilServerReady(client)
    {"worker": worker, "repository": repository}[case](client)


if __name__ == "__main__":
    main(*sys.argv[1:])
