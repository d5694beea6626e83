"""Uses the kserve client, in its own environment: kserve_user.py HTTP_ADDRESS GRPC_ADDRESS"""

import asyncio
import sys

import kserve
import numpy as np

A, B = np.array([[[1, 2, 3, 4]], [[8, 6, 4, 2]]], np.float32)


def request(binary):
    inputs = [kserve.InferInput(name, [1, 4], "FP32") for name in "AB"]
    for tensor, array in zip(inputs, (A, B), strict=True):
        tensor.set_data_from_numpy(array, binary_data=binary)
    return kserve.InferRequest("add_sub", inputs, request_id="mine")


def check(response):
    assert (response.id, response.model_name) == ("mine", "add_sub"), response
    outputs = {output.name: output.as_numpy().tolist() for output in response.outputs}
    assert outputs == {"SUM": (A + B).tolist(), "DIFFERENCE": (A - B).tolist()}, outputs


async def main(http_address, grpc_address):
    rest = kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2"))
    grpc = kserve.InferenceGRPCClient(grpc_address)
    assert await grpc.is_server_ready() and await grpc.is_model_ready("add_sub")
    for binary in False, True:
        check(await rest.infer(f"http://{http_address}", request(binary), model_name="add_sub"))
        check(await grpc.infer(request(binary)))
    await rest.close()
    await grpc.close()


asyncio.run(main(*sys.argv[1:]))
