"""Calls that are bound once and run many times."""

import asyncio
import gc

import numpy as np
import pillion
import pytest
from harness import FIXTURES


@pytest.mark.parametrize("length", [2, 100_000])
def test_each_run_reads_what_the_input_holds_then(client, double, length):
    x, y = client.empty((1, length)), client.empty((1, length))
    placed, unplaced = double.prepare({"x": x}, out={"y": y}), double.prepare(x)
    kept = []
    for value in range(20):
        x[...] = value
        result = placed.run()
        assert result["y"] is y and (y == 2 * value).all() and result.stats.bytes_copied == 0
        kept.append(unplaced.run()["y"])
    assert [array[0, -1] for array in kept] == list(range(0, 40, 2))


def test_some_outputs_may_have_places_and_the_call_keeps_its_arrays(client):
    model = client.load(FIXTURES / "pair.onnx")
    a, total = client.empty((1, 3)), client.empty((1, 3))
    a[...] = 1, 2, 3
    expected = model.infer({"a": a, "b": a})["mixed"].copy()
    call = model.prepare({"a": a, "b": a}, out={"sum": total})
    del a
    gc.collect()
    client.empty((1, 3))[...] = -1
    for _ in range(3):
        result = call.run()
        assert list(result) == ["sum", "mixed"] and result["sum"] is total
        assert total.tolist() == [[2, 4, 6]] and (result["mixed"] == expected).all()


def test_runs_share_batches_and_can_be_awaited(client):
    model = client.load(FIXTURES / "double.onnx", max_batch=2, max_wait="60s")
    rows = client.empty((2, 1))
    calls = [model.prepare(rows[:1]), model.prepare(rows[1:])]

    async def both():
        return await asyncio.gather(*(call.run_async() for call in calls))

    for first in (1, 5):
        rows[:, 0] = first, first + 1
        results = asyncio.run(both())
        assert [result["y"][0, 0] for result in results] == [2 * first, 2 * first + 2]
        assert results[0].stats.batch_size == 2


def test_what_would_need_a_copy_is_refused(client, double):
    shared = client.empty((2, 4))
    for x in ([[1.0]], np.ones((1, 4), "float32"), shared.T, shared[:, ::2], shared.view(">f4")):
        with pytest.raises(pillion.InvalidRequest, match="where it lies"):
            double.prepare({"x": x})
    with pytest.raises(pillion.InvalidRequest, match="where it lies"):
        double.prepare(shared, out={"y": np.empty((2, 4), "float32")})
    with pytest.raises(pillion.InvalidRequest, match="expected float32, got float16"):
        double.prepare(client.empty((1, 4), "float16"))


def test_it_outlives_the_daemon(daemon, start, client, double):
    x = client.empty((1, 1))
    x[...] = 4
    call = double.prepare(x)
    assert all(call.run()["y"] == 8 for _ in range(20))
    daemon.stop()
    with pytest.raises(pillion.Unavailable):
        call.run()
    start()
    assert all(call.run()["y"] == 8 for _ in range(20))
