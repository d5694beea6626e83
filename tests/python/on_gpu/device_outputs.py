"""Outputs that stay on a GPU with no place of their own."""

import asyncio
import os
from pathlib import Path

import library
import numpy as np
import pillion
import pytest
from library import DEVICE, SHAPE, Tensor, own_status, regions

FIXTURES = Path(__file__).parents[3] / ".cache/fixtures"
X = np.arange(64, dtype=np.float32)[None]


def test_they_feed_the_next_call_with_no_copy_and_stay_valid(client, model):
    x = client.empty(SHAPE, device=DEVICE)
    x.copy_from(X)
    results = [model.infer(x, device=DEVICE)]
    results.append(model.submit(results[-1]["y"], device=DEVICE).result())
    results.append(asyncio.run(model.infer_async(results[-1]["y"], device=DEVICE)))
    results.extend(model.stream(results[-1]["y"], device=DEVICE))
    results.append(model.infer(results[-1]["y"], out={"y": DEVICE}))
    assert [result.stats.bytes_copied for result in results] == [0] * 5 and regions(client) == 2
    client.close()
    for power, result in enumerate(results, 1):
        y = result["y"]
        assert (y.device, y.dtype, y.shape) == (DEVICE, "float32", SHAPE)
        np.testing.assert_array_equal(y.numpy(), X * 2**power, strict=True)


def test_one_whose_size_depends_on_values_is_right(client):
    nonzero = client.load(FIXTURES / "nonzero.onnx", engine="onnxruntime")
    for count in 0, 3, 3, 400, 50, 0:
        where = nonzero.infer(np.arange(500) < count, device=DEVICE)["where"]
        np.testing.assert_array_equal(where.numpy(), [np.arange(count)], strict=True)


def test_one_of_unknown_size_comes_by_the_host_only_when_it_has_grown(client, identity):
    for length, has_grown in (100, True), (100, False), (4000, True), (500, False), (4000, False):
        x = client.empty(length, device=DEVICE)
        x.copy_from(np.arange(length, dtype=np.float32))
        result = identity.infer(x, device=DEVICE)
        placed = identity.infer(x, out={"output": client.empty(length, device=DEVICE)})
        assert (result.stats.bytes_copied > placed.stats.bytes_copied) == has_grown, length
        np.testing.assert_array_equal(result["output"].numpy(), x.numpy(), strict=True)


def test_each_output_can_go_its_own_way(client):
    pair = client.load(FIXTURES / "pair.onnx", engine="onnxruntime")
    inputs = {"a": [[1, 2, 3]], "b": [[4, 5, 6]]}
    expected, (first, second) = pair.infer(inputs), (spec.name for spec in pair.outputs)
    for place in "cpu", np.empty_like(expected[first]):
        result = pair.infer(inputs, out={first: place}, device=DEVICE)
        np.testing.assert_array_equal(result[first], expected[first], strict=True)
        np.testing.assert_array_equal(result[second].numpy(), expected[second], strict=True)


def test_byte_strings_stay_on_the_host_and_a_bad_device_is_refused(identity, client, model):
    assert identity.infer([b"a"], device=DEVICE)["output"].tolist() == [b"a"]
    for error, words, device in [
        (pillion.InvalidRequest, "expected a device", "tpu"),
        (pillion.InvalidRequest, "expected a device", 0),
        (pillion.NotFound, "sees no device", f"{library.API}:99"),
    ]:
        with pytest.raises(error, match=words):
            model.infer(X, device=device)
    with pytest.raises(pillion.InvalidRequest, match="needs a place"):
        model.prepare(client.empty(SHAPE), out={"y": DEVICE})


@pytest.mark.parametrize("way", ["the call's stream", "DLPack", "the interface"])
def test_memory_is_used_again_only_after_its_readers(model, way):
    own, other, seen = library.new_stream(), library.new_stream(), Tensor()
    library.synchronize()
    y = model.infer(X, device=DEVICE, stream=own)["y"]
    if way == "DLPack":
        y.__dlpack__(stream=other)
    elif way == "the interface":
        assert y.__cuda_array_interface__["data"] == (y.address, False)
    address = y.address
    library.copy(seen.address, address, seen.size, own if way == "the call's stream" else other)
    del y
    assert model.infer(-X, device=DEVICE, stream=own)["y"].address == address
    np.testing.assert_array_equal(seen.read(), 2 * X)


def test_memory_goes_back_beyond_what_is_kept_for_later_calls(client, identity):
    if "STAND_IN_MACHINE" in os.environ:
        pytest.skip("needs a real GPU, as a stand-in takes minutes for so much memory")
    if library.leaks_virtual_memory():
        pytest.skip("before ROCm 7.1 the client keeps all that it has allocated")
    small = identity.infer(X, device=DEVICE)["output"]
    large = identity.infer(client.empty((257 << 20) // 4), device=DEVICE)["output"]
    held = own_status(client)["mapped_bytes"]
    del small, large
    assert held - own_status(client)["mapped_bytes"] == 258 << 20
