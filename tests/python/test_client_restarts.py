"""A Python client that outlives its daemon."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import pillion
import pytest
from harness import FIXTURES, PATIENCE, eventually

ONE = np.ones((1, 2000), "float32")


def test_models_arrays_and_results_stay_usable(daemon, start, client, double):
    from_bytes = client.load((FIXTURES / "echo.onnx").read_bytes())
    shared = SharedMemory(create=True, size=ONE.nbytes)
    shared.unlink()
    registered = client.register(shared).view("float32").reshape(ONE.shape)
    own, earlier = client.empty(ONE.shape), double.infer(ONE)["y"]
    registered[...], own[...] = 3, 4
    daemon.stop()
    with pytest.raises(pillion.Unavailable):
        double.infer(ONE)

    start()
    later = double.infer(5 * ONE)["y"]
    for x, value in ((earlier, 2), (registered, 3), (own, 4), (later, 10)):
        result = double.infer({"x": x})
        assert result.stats.bytes_copied == 0 and (result["y"] == 2 * value).all()
    double.infer({"x": own}, out={"y": earlier})
    assert (earlier == 8).all() and (later == 10).all()
    assert (from_bytes.infer(ONE)["y"] == 1).all()
    del registered, x


def test_calls_wait_for_the_next_daemon_as_long_as_connect_would(daemon, start):
    with pillion.connect(daemon.socket, timeout=PATIENCE) as client, ThreadPoolExecutor() as pool:
        model = client.load(FIXTURES / "double.onnx")
        daemon.stop()
        with pytest.raises(pillion.DeadlineExceeded):
            model.infer(ONE, timeout=0.02)
        calls = [pool.submit(model.infer, value * ONE) for value in range(4)]
        start()
        assert [call.result(PATIENCE)["y"][0, 0] for call in calls] == [0, 2, 4, 6]


def test_asyncio_fails_what_was_interrupted_and_goes_on(daemon, start):
    async def main(client):
        model = client.load(FIXTURES / "double.onnx", max_batch=2, max_wait="60s")
        interrupted = model.submit(ONE)
        eventually(lambda: client.status()["models"][0]["queued"] == 1)
        asyncio.get_running_loop().call_soon(daemon.stop)
        with pytest.raises(pillion.Unavailable, match="the next call reconnects"):
            await interrupted
        pair = asyncio.gather(model.infer_async(2 * ONE), model.infer_async(3 * ONE))
        await asyncio.to_thread(start)
        assert [result["y"][0, 0] for result in await pair] == [4, 6]

    with pillion.connect(daemon.socket, timeout=PATIENCE) as client:
        asyncio.run(main(client))


def test_a_client_may_start_first_and_then_change_its_directory(start, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ThreadPoolExecutor() as pool:
        connecting = pool.submit(pillion.connect, "socket", timeout=PATIENCE)
        first = start()
        with connecting.result() as client:
            monkeypatch.chdir(FIXTURES)
            first.stop()
            start()
            assert client.status()["models"] == []
