"""System shared memory."""

import uuid

import numpy as np
import pytest
import tritonclient.utils.shared_memory as shm
from clients import assert_same, eventually, floats, header, strings
from differences import (
    EXISTS,
    INVALID,
    NO_SUCH_KEY,
    NOT_FOUND,
    OUTPUT_PLACE_TOO_SMALL,
)
from tritonclient.utils import InferenceServerException, serialize_byte_tensor

SIZE = 8192
A, B = floats([1, 2, 3, 4]), floats([8, 6, 4, 2])


class Region:
    def __init__(self):
        name = f"compat{uuid.uuid4().hex}"
        self.key = f"/{name}"
        self.handle = shm.create_shared_memory_region(name, self.key, SIZE)

    def write(self, array, offset=0):
        shm.set_shared_memory_region(self.handle, [array], offset)

    def read(self, offset, shape=(1, 4), dtype=np.float32):
        return shm.get_contents_as_numpy(self.handle, dtype, shape, offset).copy()


@pytest.fixture
def new_region(server, http):
    """Each registration gets its own, since Triton 2.51 mishandles a key that it has already."""
    made = []

    def make():
        made.append(Region())
        return made[-1]

    def unregisters():
        try:
            http.unregister_system_shared_memory()
        except InferenceServerException:
            # Triton can still hold a region for a moment after its answer.
            if server.name != "triton":
                raise
            return False
        return True

    yield make
    for region in made:
        shm.destroy_shared_memory_region(region.handle)
    eventually(unregisters)


@pytest.fixture
def region(http, new_region):
    """Registered as `all`. Names are the server's, so either protocol can use it."""
    region = new_region()
    http.register_system_shared_memory("all", region.key, SIZE)
    return region


def shared_input(client, name, offset=0, size=16, region="all"):
    return client.library.InferInput(name, [1, 4], "FP32").set_shared_memory(region, size, offset)


def shared_output(client, name, offset=0, size=16, region="all"):
    output = client.output(name)
    output.set_shared_memory(region, size, offset)
    return output


def test_register_status_and_unregister(client, region, new_region):
    a, b = new_region().key, new_region().key
    client.register_system_shared_memory("a", a, 64)
    client.register_system_shared_memory("b", b, 32)
    assert client.regions() == {"all": (region.key, 0, SIZE), "a": (a, 0, 64), "b": (b, 0, 32)}
    assert client.regions("a") == {"a": (a, 0, 64)}
    for _ in range(2):
        client.unregister_system_shared_memory("a")
    assert set(client.regions()) == {"all", "b"}
    with client.refused(NOT_FOUND):
        client.regions("a")
    client.unregister_system_shared_memory()
    assert client.regions() == {}
    with client.refused(NOT_FOUND):
        client.infer("scores", [shared_input(client, "IN")])


def test_bad_registrations(server, client, region, new_region):
    with client.refused(EXISTS):
        client.register_system_shared_memory("all", region.key, 64)
    with client.refused(NO_SUCH_KEY[server.name]):
        client.register_system_shared_memory("a", f"{region.key}-absent", 64)
    for size, offset in (SIZE + 1, 0), (64, SIZE):
        with client.refused(INVALID):
            client.register_system_shared_memory("a", new_region().key, size, offset)
    assert client.regions() == {"all": (region.key, 0, SIZE)}


@pytest.mark.parametrize("model", ["add_sub", "twice"])
def test_all_tensors_at_offsets(client, region, model):
    names = {"add_sub": ("A", "B", "SUM", "DIFFERENCE"), "twice": ("X", "Y", "TWICE_X", "TWICE_Y")}
    a, b, first, second = names[model]
    region.write(A)
    region.write(B, 20)
    inputs = [shared_input(client, a), shared_input(client, b, 20)]
    outputs = [shared_output(client, first, 64, 32), shared_output(client, second, SIZE - 16)]
    result = client.infer(model, inputs, outputs=outputs)
    expected = (A + B, A - B) if model == "add_sub" else (2 * A, 2 * B)
    assert_same(region.read(64), expected[0])
    assert_same(region.read(SIZE - 16), expected[1])
    assert not region.read(80).any()
    for output in header(result)["outputs"]:
        assert (output["datatype"], *map(int, output["shape"])) == ("FP32", 1, 4)
        assert "data" not in output


@pytest.mark.parametrize("way", ["infer", "async"])
def test_inline_and_shared_in_one_request(client, region, way):
    region.write(A)
    inputs = [shared_input(client, "A"), *client.inputs(B=B)]
    outputs = [shared_output(client, "SUM", 64), client.output("DIFFERENCE")]
    result = (
        client.infer("add_sub", inputs, outputs=outputs)
        if way == "infer"
        else client.submit("add_sub", inputs, outputs=outputs)()
    )
    assert_same(region.read(64), A + B)
    assert_same(result.as_numpy("DIFFERENCE"), A - B)


def test_on_a_stream(grpc, region):
    with grpc.stream() as answers:
        for array in A, B:
            region.write(array)
            outputs = [shared_output(grpc, "OUT", 64)]
            grpc.async_stream_infer("scores", [shared_input(grpc, "IN")], outputs=outputs)
            answers.result()
            assert_same(region.read(64), array)


def test_byte_strings(client, region):
    words = strings(b"one", b"", b"\xff\0")
    serialized = serialize_byte_tensor(words)
    region.write(serialized)
    tensor = client.library.InferInput("IN", [3], "BYTES")
    tensor.set_shared_memory("all", len(serialized.item()))
    client.infer("text", [tensor], outputs=[shared_output(client, "OUT", 64, 64)])
    assert_same(region.read(64, [3], np.object_), words)


@pytest.mark.parametrize("offset", [4096, 24])
def test_a_region_that_starts_within_its_file(server, client, new_region, offset):
    if server.name == "triton":
        pytest.skip("Triton 2.51 refuses an offset within a page, and misreads at any other")
    region = new_region()
    client.register_system_shared_memory("part", region.key, SIZE - offset, offset)
    assert client.regions("part") == {"part": (region.key, offset, SIZE - offset)}
    region.write(A, offset + 16)
    result = client.infer("scores", [shared_input(client, "IN", 16, region="part")])
    assert_same(result.as_numpy("OUT"), A)


def test_bounds(server, client, new_region):
    region = new_region()
    client.register_system_shared_memory("small", region.key, 64)
    for place in {"offset": 52}, {"offset": 64}, {"offset": 2**63 - 1}, {"size": 12}, {"size": 20}:
        with client.refused(INVALID):
            client.infer("scores", [shared_input(client, "IN", region="small", **place)])
    for place, status in [
        ({"region": "small", "offset": 52}, INVALID),
        ({"region": "unknown"}, NOT_FOUND),
        ({"region": "small", "size": 12}, OUTPUT_PLACE_TOO_SMALL[server.name]),
    ]:
        with client.refused(status):
            client.infer("scores", {"IN": A}, outputs=[shared_output(client, "OUT", **place)])
    assert not region.read(0, [SIZE], np.uint8).any()
