"""The extension for CUDA's shared memory, with HIP's handles from the stand-in."""

import base64
import ctypes

import numpy as np
import pytest
import servers
from clients import Client, assert_same, floats
from differences import INVALID, NOT_FOUND
from stand_ins import stand_in_machine

SIZE = 4096
TO_DEVICE, TO_HOST = 1, 2


class Block:
    """Memory on the first GPU."""

    def __init__(self, hip):
        self.hip, self.address = hip, ctypes.c_void_p()
        handle = ctypes.create_string_buffer(64)
        assert hip.hipMalloc(ctypes.byref(self.address), ctypes.c_size_t(SIZE)) == 0
        assert hip.hipIpcGetMemHandle(handle, self.address) == 0
        self.handle = base64.b64encode(handle.raw)

    def copy(self, array, direction):
        ends = self.address, ctypes.c_void_p(array.ctypes.data)
        ends = ends if direction == TO_DEVICE else reversed(ends)
        assert self.hip.hipMemcpy(*ends, ctypes.c_size_t(array.nbytes), direction) == 0
        return array


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("machine")
    variables = stand_in_machine(folder)
    model = servers.FIXTURES / "pair.onnx"
    with (
        pytest.MonkeyPatch.context() as patch,
        servers.pillion(model, "--allow-client-shm", environment=variables) as server,
    ):
        patch.setenv("STAND_IN_MACHINE", str(folder))
        yield server, ctypes.CDLL(folder / "lib/libamdhip64.so.7")


def test_inputs_and_outputs_on_a_gpu(machine, protocol):
    server, hip = machine
    source, target, a = Block(hip), Block(hip), floats([1, 2, 3], [4, 5, 6])
    source.copy(a, TO_DEVICE)
    with Client(server, protocol) as client:
        client.register_cuda_shared_memory("source", source.handle, 0, SIZE)
        client.register_cuda_shared_memory("target", target.handle, 0, SIZE)
        inputs, output = client.inputs(a=a, b=10 * a), client.output("sum")
        inputs[0].set_shared_memory("source", a.nbytes)
        output.set_shared_memory("target", a.nbytes)
        result = client.infer("pair", inputs, outputs=[output, client.output("mixed")])
        assert_same(target.copy(np.zeros_like(a), TO_HOST), 11 * a)
        assert_same(result.as_numpy("mixed"), 10 * a * a @ floats([1, 0], [0, 1], [2, -1]))

        assert "target" in str(client.get_cuda_shared_memory_status())
        client.unregister_cuda_shared_memory()
        with client.refused(NOT_FOUND):
            client.infer("pair", inputs)


def test_bad_registrations(machine, protocol):
    server, hip = machine
    with Client(server, protocol) as client:
        for handle, gpu, words in (
            (base64.b64encode(b"short"), 0, "64 bytes"),
            (Block(hip).handle, 7, "GPU 7"),
        ):
            with client.refused(INVALID, words):
                client.register_cuda_shared_memory("bad", handle, gpu, SIZE)
