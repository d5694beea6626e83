"""The Python client's tensors on a GPU."""

import gc
import os
import threading
import weakref

import numpy as np
import pillion
import pytest
from library import DEVICE, FILLED, SHAPE, ByDlpack, regions


@pytest.fixture
def provide(client):
    """Serves functions from `x` to `y`, on the GPU unless told otherwise."""
    thread, rows = threading.Thread(target=client.run_providers), ("float32", (-1, 64))

    def serve(name, function, device=DEVICE):
        client.provide(name, inputs={"x": rows}, outputs={"y": rows}, device=device)(function)
        if thread.ident is None:
            thread.start()
        return client.model(name)

    yield serve
    client.stop_providers()
    thread.join()


def test_tensors_from_the_daemon_are_used_in_place(client, model):
    x, y = (client.empty(SHAPE, device=DEVICE) for _ in range(2))
    values = np.arange(64, dtype=np.float32)[None]
    x.copy_from(values)
    result = model.infer({"x": x}, out={"y": y})
    assert result["y"] is y and (result.stats.bytes_copied, result.stats.device) == (0, 0)
    assert (y.numpy() == 2 * values).all() and (model.infer(y)["y"] == 4 * values).all()
    with pytest.raises(pillion.InvalidRequest, match="expected float32"):
        model.infer(client.empty(SHAPE, "int32", device=DEVICE))


def test_another_librarys_tensor_is_opened_once_and_waited_for(client, model):
    x, y = ByDlpack(), ByDlpack()
    for _ in range(3):
        assert model.infer({"x": x}, out={"y": y}).stats.bytes_copied == 0
    assert regions(client) == 2
    assert (model.infer(y)["y"] == 4 * FILLED).all()

    registered = client.register(ByDlpack())
    assert (model.infer(registered)["y"] == 2 * FILLED).all() and regions(client) == 3
    del registered
    assert regions(client) == 2


def test_a_request_keeps_its_tensors_until_the_daemon_is_done(client, model):
    x = ByDlpack()
    pending, alive = model.submit(x), weakref.ref(x)
    del x
    gc.collect()
    assert alive() is not None
    assert (pending.result()["y"] == 2 * FILLED).all()
    client.status()
    assert alive() is None


@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_a_real_library_both_ways(client, model, name):
    if "STAND_IN_MACHINE" in os.environ:
        pytest.skip("needs a real GPU")
    library = pytest.importorskip(name)
    x = library.arange(64, dtype=library.float32).reshape(SHAPE)
    x, y = x.cuda() if name == "torch" else x, client.empty(SHAPE, device=DEVICE)
    assert model.infer({"x": x + 1}, out={"y": y}).stats.bytes_copied == 0
    assert bool((library.from_dlpack(y) == 2 * x + 2).all())


def test_a_prepared_call_runs_on_the_device(client, model):
    x, y = (client.empty(SHAPE, device=DEVICE) for _ in range(2))
    call = model.prepare({"x": x}, out={"y": y})
    for value in range(12):
        x.copy_from(np.full(SHAPE, value, np.float32))
        assert call.run().stats.bytes_copied == 0 and (y.numpy() == 2 * value).all()


def test_a_provider_reads_and_writes_its_batch_on_the_device(client, provide):
    def add_one(x, out):
        y = out("y", x.shape)
        assert x.device == y.device == DEVICE
        y.copy_from(x.numpy() + 1)
        return y

    model, values = provide("add_one", add_one), np.arange(64, dtype=np.float32)[None]
    assert (model.infer(values)["y"] == values + 1).all()
    x, y = (client.empty(SHAPE, device=DEVICE) for _ in range(2))
    x.copy_from(2 * values)
    model.infer(x, out={"y": y})
    assert (y.numpy() == 2 * values + 1).all()


def test_a_provider_gives_any_tensor_on_its_gpu_or_the_host(client, provide):
    ones = np.ones(SHAPE, np.float32)
    assert (provide("same", lambda x: x).infer(ones)["y"] == 1).all()
    assert (provide("foreign", lambda x: ByDlpack()).infer(ones)["y"] == FILLED).all()
    assert (provide("host", lambda x: 3 * x.numpy()).infer(ones)["y"] == 3).all()
    with pytest.raises(pillion.ModelError, match="expected float32, got int32"):
        provide("integers", lambda x: client.empty(SHAPE, "int32", device=DEVICE)).infer(ones)
    with pytest.raises(pillion.ModelError, match=f"lies on {DEVICE}"):
        provide("no_device", lambda x: ByDlpack(), device=None).infer(ones)


def test_a_provider_on_a_gpu_gets_zeros_and_may_keep_its_tensors(provide):
    kept = []

    def accumulates(x, out):
        y = out("y", x.shape)
        y.copy_from(y.numpy() + x.numpy())
        if len(kept) < 20 and x.numpy().max() > 2:
            kept.append((x, y))
        return y

    model = provide("accumulates", accumulates)
    for value in range(1, 26):
        assert (model.infer(np.full(SHAPE, value, np.float32))["y"] == value).all()
    means = [(x.numpy().mean(), y.numpy().mean()) for x, y in kept]
    assert means == [(value, value) for value in range(3, 23)]


def test_a_generator_on_a_gpu_keeps_its_own_inputs(provide):
    def repeat(x):
        for _ in range(4):
            yield x

    model = provide("repeat", repeat)
    streams = [model.stream(np.full(SHAPE, value, np.float32), prefetch=1) for value in (1, 2)]
    pairs = [[part["y"].mean() for part in parts] for parts in zip(*streams, strict=True)]
    assert pairs == [[1, 2]] * 4


@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_a_real_library_in_a_provider(request, name):
    if "STAND_IN_MACHINE" in os.environ:
        pytest.skip("needs a real GPU")
    library = pytest.importorskip(name)
    model = request.getfixturevalue("provide")(name, lambda x: 2 * library.from_dlpack(x))
    assert (model.infer(np.ones(SHAPE, np.float32))["y"] == 2).all()
