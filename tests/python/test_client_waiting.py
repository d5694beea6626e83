"""Threads, asyncio, timeouts, signals and fork, through the Python client."""

import asyncio
import os
import signal
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pillion
import pytest
from harness import FIXTURES, eventually


def row(value, client=None):
    x = (client.empty if client else np.empty)((1, 2000), "float32")
    x[...] = value
    return x


def in_a_child(action):
    """Gives a function that waits for the child, and asserts that `action` raised nothing."""
    pid = os.fork()
    if pid == 0:
        status = 1
        try:
            signal.alarm(60)
            action()
            status = 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)

    def join():
        assert os.waitpid(pid, 0)[1] == 0

    return join


def test_errors_have_their_classes(client, tmp_path):
    cases = [
        (pillion.Unavailable, "no daemon listens", lambda: pillion.connect(tmp_path / "none")),
        (pillion.NotFound, "no model is called", lambda: client.model("none")),
        (pillion.NotFound, "cannot open", lambda: client.load(tmp_path / "none.onnx")),
        (pillion.ModelError, "not an ONNX file", lambda: client.load(b"garbage")),
        (
            pillion.InvalidRequest,
            "did you mean `max_batch`",
            lambda: client.load("builtin:noop", max_bach=2),
        ),
        (
            pillion.InvalidRequest,
            "unknown key",
            lambda: client.load("builtin:noop", **{"a\n[b]": 1}),
        ),
        (pillion.InvalidRequest, "lengths of 0 or more", lambda: client.empty((-1, 2))),
        (pillion.InvalidRequest, "at most", lambda: client.empty((2**40, 2**40))),
        (pillion.InvalidRequest, "a type such as", lambda: client.empty(2, "float33")),
        (pillion.InvalidRequest, "a device such as", lambda: client.empty(2, device="tpu")),
    ]
    for kind, words, action in cases:
        with pytest.raises(kind, match=words) as raised:
            action()
        assert isinstance(raised.value, pillion.Error)


def test_a_client_can_start_before_the_daemon_and_loads_are_shared_by_content(start, tmp_path):
    with ThreadPoolExecutor() as pool:
        early = pool.submit(pillion.connect, tmp_path / "socket", name="camera-1", timeout=60)
        start()
        client = early.result()
    path = FIXTURES / "double.onnx"
    assert client.load(path).name == client.load(path.read_bytes()).name == "double"
    assert client.status()["clients"][0]["name"] == "camera-1"
    client.unload("double")
    assert client.status()["models"] == []


def test_threads_wait_without_the_gil_and_share_a_batch(client):
    model = client.load(FIXTURES / "double.onnx", max_batch=4, max_wait="60s")

    def work(value):
        for turn in range(50):
            result = model.infer({"x": row(value + turn)})
            assert (result["y"] == 2 * (value + turn)).all() and result.stats.batch_size == 4

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [0, 100, 200, 300]))


def test_a_pending_request_can_be_polled_waited_for_and_cancelled(daemon, double):
    with daemon.stopped():
        kept, cancelled = double.submit(row(1)), double.submit(row(2))
        with pytest.raises(TimeoutError, match="goes on"):
            kept.result(0.01)
        cancelled.cancel()
        assert not kept.done() and cancelled.done()
    eventually(kept.done)
    assert kept.result() is kept.result() and (kept.result()["y"] == 2).all()
    for _ in range(2):
        with pytest.raises(pillion.Cancelled):
            cancelled.result()


def test_close_ends_a_wait_in_another_thread(daemon, client, double):
    with daemon.stopped(), ThreadPoolExecutor() as pool:
        pending = double.submit(row(1))
        waits = [pool.submit(pending.result) for _ in range(2)]
        client.close()
        assert all(isinstance(wait.exception(), pillion.Unavailable) for wait in waits)


def test_a_request_that_timed_out_never_writes_into_a_later_ones_result(daemon, client):
    model = client.load(FIXTURES / "double.onnx", instances=2)
    place = client.empty((1, 2000))
    with daemon.stopped():
        for out in (None, {"y": place}, {"y": client.empty((1, 2000))}):
            with pytest.raises(pillion.DeadlineExceeded):
                model.infer(row(1, client), out=out, timeout=0.01)
        # None of their memory is handed out again while the daemon may still use it.
        fresh = [row(5, client) for _ in range(8)]
        later = [model.submit(x) for x in fresh]
        with pytest.raises(pillion.Overloaded, match="may still write"):
            model.submit(row(2), out={"y": place})
        with pytest.raises(pillion.DeadlineExceeded, match="earlier request"):
            model.infer(place, timeout=0.01)
    assert (model.infer(row(2), out={"y": place})["y"] == 4).all()
    assert all((pending.result()["y"] == 10).all() for pending in later)
    assert (place == 4).all() and (np.array(fresh) == 5).all()


def test_the_output_of_a_request_in_flight_cannot_be_used(daemon, client, double):
    places = client.empty((2, 2000))
    with daemon.stopped():
        pending = [double.submit(row(at), out={"y": places[at : at + 1]}) for at in range(2)]
        with pytest.raises(pillion.InvalidRequest, match="in flight"):
            double.infer(places)
    assert [one.result()["y"][0, 0] for one in pending] == [0, 2]


def test_ctrl_c_interrupts_every_wait(daemon, client, double, tmp_path):
    waits = [
        lambda: double.infer(row(1)),
        lambda: double.submit(row(1)).result(),
        lambda: client.load(FIXTURES / "pair.onnx"),
        client.status,
        lambda: pillion.connect(daemon.socket, timeout=600),
        lambda: pillion.connect(tmp_path / "none", timeout=600),
    ]
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with daemon.stopped():
        for wait in waits:
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
                wait()
    signal.signal(signal.SIGINT, previous)
    assert (double.infer(row(3))["y"] == 6).all()


def test_asyncio_keeps_many_in_flight_with_no_thread(client):
    model = client.load(FIXTURES / "double.onnx", max_batch=50, max_wait="60s")
    threads = len(os.listdir("/proc/self/task"))

    async def main():
        results = await asyncio.gather(*(model.infer_async(row(value)) for value in range(200)))
        assert [result["y"][0, 0] for result in results] == list(range(0, 400, 2))
        assert {result.stats.batch_size for result in results} == {50}
        assert len(os.listdir("/proc/self/task")) <= threads

    asyncio.run(main())
    asyncio.run(main())


def test_asyncio_timeouts_cancellation_and_close(daemon, client):
    model = client.load(FIXTURES / "double.onnx", max_wait="60s")

    async def main():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(model.infer_async(row(1)), 0.02)
        assert client.status()["models"][0]["queued"] == 0
        with daemon.stopped():
            with pytest.raises(pillion.DeadlineExceeded):
                await model.infer_async(row(1), timeout=0.02)
            asyncio.get_running_loop().call_later(0.01, client.close)
            with pytest.raises(pillion.Unavailable):
                await model.infer_async(row(1))

    asyncio.run(main())


def test_event_loops_and_blocking_threads_share_one_connection(double):
    async def awaiting(value):
        for turn in range(300):
            assert (await double.infer_async(row(value + turn)))["y"][0, 0] == 2 * (value + turn)

    def blocking(value):
        for turn in range(300):
            assert double.infer(row(value + turn))["y"][0, 0] == 2 * (value + turn)

    with ThreadPoolExecutor(4) as pool:
        runs = [pool.submit(asyncio.run, awaiting(value)) for value in (0, 1000)]
        runs += [pool.submit(blocking, value) for value in (2000, 3000)]
        for run in runs:
            run.result(60)


def test_a_child_of_fork_keeps_its_values_and_connects_again(daemon, client, double):
    x = row(1, client)
    kept = [double.infer(x)["y"], x]
    with daemon.stopped():
        pending = double.submit(row(4, client))
        has_reused, reused = os.pipe()

        def child():
            uses = [
                lambda: double.infer(row(1)),
                lambda: client.empty(4),
                client.status,
                pending.result,
            ]
            for use in uses:
                with pytest.raises(pillion.Unavailable, match="fork"):
                    use()
            client.close()
            os.read(has_reused, 1)
            assert (kept[0] == 2).all() and (x == 1).all()
            own = pillion.connect(daemon.socket).model("double")
            assert (own.infer(kept[0])["y"] == 4).all()
            x[...] = -1
            kept.clear()

        join = in_a_child(child)
    assert (pending.result()["y"] == 8).all()
    address = kept.pop(0).ctypes.data
    x[...] = 9
    results = [double.infer(x)["y"] for _ in range(4)]
    assert address in [result.ctypes.data for result in results]
    os.write(reused, b".")
    join()
    assert (x == 9).all() and (double.infer(x)["y"] == 18).all()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forking_while_other_threads_call(daemon, client, double):
    is_over = threading.Event()

    def call(model, client, until):
        while not until():
            assert model.infer(row(3, client))["y"][0, 0] == 6

    def child():
        own, turns = pillion.connect(daemon.socket), iter(range(40, -9, -1))
        with ThreadPoolExecutor(3) as pool:
            list(
                pool.map(
                    lambda _: call(own.model("double"), own, lambda: next(turns) <= 0), range(3)
                )
            )

    with ThreadPoolExecutor(3) as pool:
        runs = [pool.submit(call, double, client, is_over.is_set) for _ in range(3)]
        try:
            for _ in range(30):
                in_a_child(child)()
        finally:
            is_over.set()
        for run in runs:
            run.result()


def test_a_latest_only_request_takes_the_place_of_its_streams_last(client):
    model = client.load(FIXTURES / "double.onnx", max_batch=3, max_wait="60s")
    stale = model.submit(row(1), latest_only=True, stream_key="cam-1")
    other = model.submit(row(2), latest_only=True)
    latest = model.submit(row(3), latest_only=True, stream_key="cam-1")
    with pytest.raises(pillion.Cancelled):
        stale.result(60)
    model.infer(row(4), latest_only=True, stream_key="cam-2")
    assert [pending.result()["y"][0, 0] for pending in (other, latest)] == [4, 6]


def test_a_stream_key_is_short_text_and_needs_latest_only(double):
    for words, options in [
        ("latest_only=True", {"stream_key": "cam-1"}),
        ("expected a str", {"latest_only": True, "stream_key": 1}),
        ("at most 1024 bytes", {"latest_only": True, "stream_key": "é" * 513}),
    ]:
        for call in (double.infer, double.submit):
            with pytest.raises(pillion.InvalidRequest, match=words):
                call(row(1), **options)
