"""Other libraries' tensors on a GPU, of any memory, layout and stream."""

import os
import subprocess
import sys
import time
from types import SimpleNamespace

import library
import numpy as np
import pillion
import pytest
from library import FILLED, SHAPE, ByDlpack, ByInterface, Tensor, regions

each_protocol = pytest.mark.parametrize("kind", [ByDlpack, ByInterface])
each_memory = pytest.mark.parametrize(
    ("allocate", "copied"), [(library.allocate, 0), (library.map_pages, 512)]
)


def described(*arguments, **keywords):
    return SimpleNamespace(__cuda_array_interface__=library.interface(*arguments, **keywords))


@each_protocol
@each_memory
@pytest.mark.parametrize("has_stream", [False, True])
def test_every_run_follows_the_producers_stream(client, model, kind, allocate, copied, has_stream):
    x, y = (kind(allocate=allocate, stream=library.new_stream()) for _ in range(2))
    options = {"out": {"y": y}, "stream": library.new_stream() if has_stream else None}
    call = model.prepare(x, **options)
    registered = client.register(x)
    ways = [call.run, call.run, lambda: call.submit().result()]
    ways += [lambda: model.infer(x, **options), lambda: model.infer(registered, **options)]
    for byte, run in enumerate(ways, 0x30):
        value = x.fill(byte)
        y.fill(0)
        assert run().stats.bytes_copied == copied
        assert (y.read() == 2 * value).all()


def test_copies_of_tensors_with_no_handle_use_one_region(client, model):
    tensors = [ByDlpack(allocate=library.map_pages) for _ in range(8)]
    for _ in range(2):
        values = [x.fill(byte) for byte, x in enumerate(tensors, 0x30)]
        results = [pending.result() for pending in [model.submit(x) for x in tensors]]
        assert [result["y"].max() for result in results] == [2 * value for value in values]
    assert regions(client) == 1


def test_a_handle_that_the_daemon_cannot_open_costs_a_copy():
    if "STAND_IN_MACHINE" not in os.environ or library.API != "hip":
        pytest.skip("needs the stand-in for HIP")
    code = """
import library, pillion
model = pillion.connect().model("double")
for _ in range(2):
    x, y = library.ByDlpack(), library.ByDlpack()
    assert model.infer(x, out={"y": y}).stats.bytes_copied == 512
    assert (y.read() == 2 * library.FILLED).all()
"""
    with pillion.connect() as client:
        # As the first processes of two containers have.
        same_pid = {"STAND_IN_PID": str(client.status()["serving_pid"])}
    command, folder = [sys.executable, "-c", code], os.path.dirname(__file__)
    subprocess.run(command, env={**os.environ, **same_pid}, cwd=folder, check=True)


def test_any_strides_go_in_and_out(identity):
    random, whole = np.random.default_rng(1), np.arange(360, dtype=np.float32).reshape(3, 4, 5, 6)
    source, target = Tensor(whole.shape), Tensor(whole.shape)
    source.write(whole)

    def over(tensor, array, view):
        address = tensor.address + view.ctypes.data - array.ctypes.data
        return described(address, view.shape, strides=view.strides)

    for _ in range(12):
        steps = tuple(slice(None, None, random.choice([1, 1, 2, -1, 7])) for _ in range(4))
        order, expected = random.permutation(4), np.zeros_like(whole)
        x, y = (array[steps].transpose(order) for array in (whole, expected))
        np.testing.assert_array_equal(identity.infer(over(source, whole, x))["output"], x)
        target.write(expected)
        identity.infer(x, out={"output": over(target, expected, y)})
        y[...] = x
        np.testing.assert_array_equal(target.read(), expected)
    repeated = np.broadcast_to(whole[0, 0], (2, 5, 6))
    np.testing.assert_array_equal(identity.infer(over(source, whole, repeated))["output"], repeated)


def test_a_bad_interface_is_refused(identity):
    x, on_host = Tensor(), np.zeros(SHAPE, np.float32)
    for words, tensor in [
        ("no GPU has memory", described(on_host.ctypes.data, SHAPE)),
        ("has no memory at", described(x.address, (1 << 32,))),
        ("has no memory at", described(x.address, (2,), strides=(1 << 40,))),
        ("a stride for each axis", described(x.address, SHAPE, strides=(8,))),
        ("make it contiguous", described(x.address, (5000, 2), strides=(0, -4))),
        ("no mask", described(x.address, SHAPE, mask=x)),
        ("byte order", described(x.address, SHAPE, typestr=">f4")),
        ("floats of 16 to 64", described(x.address, SHAPE, typestr="<c8")),
        ("not valid", described(x.address, (-1,))),
        ("not valid", SimpleNamespace(__cuda_array_interface__={})),
    ]:
        with pytest.raises(pillion.InvalidRequest, match=words):
            identity.infer({"input": tensor})
    read_only = described(x.address, SHAPE, data=(x.address, True))
    with pytest.raises(pillion.InvalidRequest, match="read-only"):
        identity.infer(on_host, out={"output": read_only})
    assert (identity.infer(read_only)["output"] == FILLED).all()
    assert identity.infer(described(0, (0, 3)))["output"].shape == (0, 3)


def test_the_daemon_lets_go_of_freed_memory_with_no_further_request(client, model):
    for _ in range(2):
        x = ByDlpack()
        assert (model.infer(x)["y"] == 2 * FILLED).all() and regions(client) == 1
        x.free()
        deadline = time.monotonic() + 300
        while regions(client):
            assert time.monotonic() < deadline
            time.sleep(0.02)


def test_an_address_that_is_used_again_gives_its_new_values(client, model):
    addresses = set()
    for byte in range(0x30, 0x38):
        x = ByDlpack()
        value = x.fill(byte)
        assert (model.infer(x)["y"] == 2 * value).all() and regions(client) == 1
        addresses.add(x.address)
        x.free()
    assert len(addresses) == 1 or "STAND_IN_MACHINE" not in os.environ
