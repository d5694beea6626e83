"""Generators as models, and the reading of their parts."""

import asyncio
import itertools
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pillion
import pytest
from harness import PATIENCE, eventually, providing, succeeded
from test_client_waiting import in_a_child

NUMBERS = ("int64", (-1,))


@pytest.fixture
def provide(client):
    """Serves a generator from `x` to `y`."""
    client.provide("idle", inputs={"x": NUMBERS}, outputs={"y": NUMBERS})(lambda x: x)

    def serve(function, **outputs):
        name, outputs = function.__name__, {"y": NUMBERS, **outputs}
        client.provide(name, inputs={"x": NUMBERS}, outputs=outputs)(function)
        return client.model(name)

    with providing(client):
        yield serve


@pytest.fixture
def closed():
    """The input of each generator of `endless` that was closed."""
    return []


@pytest.fixture
def endless(provide, closed):
    def count_on(x):
        try:
            for number in itertools.count():
                yield x + number
        except GeneratorExit:
            closed.append(int(x[0]))
            raise

    return provide(count_on)


@pytest.fixture
def gate():
    """Lets `gated` give one more part."""
    return threading.Semaphore(0)


@pytest.fixture
def gated(provide, gate):
    def wait_for_each(x):
        for number in x:
            assert gate.acquire(timeout=PATIENCE)
            yield [number]

    yield provide(wait_for_each)
    gate.release(100)


def firsts(parts):
    return [int(part["y"][0]) for part in parts]


def test_parts_come_in_order_and_stay_valid(provide):
    def grow(x, out):
        for length in x:
            y = out("y", length)
            y[...] = length
            yield {"y": y, "label": [str(length)]}

    model = provide(grow, label=("bytes", (1,)))
    lengths = [3, 0, 200_000, *range(1000, 1040)]
    parts = list(model.stream(lengths, prefetch=2))
    assert model.streams and [int(part["label"][0]) for part in parts] == lengths
    for part, length in zip(parts, lengths, strict=True):
        np.testing.assert_array_equal(part["y"], np.full(length, length), strict=True)
    assert [list(part) for part in model.stream([1], outputs=["label"])] == [["label"]]
    assert list(model.stream(np.empty(0, np.int64))) == []


def test_a_plain_model_gives_one_part(double):
    assert [part["y"].tolist() for part in double.stream([[1, 2]])] == [[[2, 4]]]


def test_generators_that_take_turns_keep_their_own_inputs(endless):
    streams = [endless.stream([start], prefetch=1) for start in (100, 200)]
    pairs = [firsts(parts) for parts in itertools.islice(zip(*streams, strict=True), 5)]
    assert pairs == [[100 + step, 200 + step] for step in range(5)]


def test_an_exception_is_the_last_item(provide):
    def fails(x):
        yield x
        raise OSError("the disk is gone")

    stream = provide(fails).stream([7])
    assert firsts([next(stream)]) == [7]
    with pytest.raises(pillion.ModelError, match="OSError: the disk is gone"):
        next(stream)
    assert list(stream) == []


def test_memory_from_an_earlier_part_stays_its_generators_own(provide):
    def counts(x, out):
        y = out("y", x.shape)
        for _ in range(3):
            y += x
            yield y

    # More of them than a provider has regions.
    model, steps = provide(counts), np.arange(70)
    streams = [model.stream([step], prefetch=1) for step in steps]
    parts = [firsts(parts) for parts in zip(*streams, strict=True)]
    assert parts == [(steps * times).tolist() for times in (1, 2, 3)]


def test_a_variable_that_holds_the_last_part_costs_no_more_memory(provide):
    def addresses(x, out):
        for _ in range(100):
            y = out("y", 1)
            y += y.ctypes.data
            yield y

    assert len(set(firsts(provide(addresses).stream([0])))) == 2


def test_each_way_of_leaving_closes_the_generator(endless, closed):
    for _ in endless.stream([1]):
        break
    eventually(lambda: closed == [1])

    with endless.stream([2]) as stream:
        part = next(stream)
    eventually(lambda: closed == [1, 2])
    assert list(stream) == [] and firsts([part]) == [2]

    with pytest.raises(pillion.DeadlineExceeded):
        for _ in endless.stream([3], timeout=0.05):
            pass


def test_stopping_a_provider_closes_its_generators(client, endless, closed):
    stream = endless.stream([1])
    next(stream)
    client.stop_providers()
    eventually(lambda: closed == [1])
    with pytest.raises(pillion.Unavailable):
        list(stream)


def test_an_exception_while_closing_is_logged(provide, caplog):
    def clumsy(x):
        try:
            while True:
                yield x
        finally:
            raise OSError("cannot tidy up")

    model = provide(clumsy)
    next(model.stream([1]))
    eventually(lambda: "cannot tidy up" in caplog.text)
    assert firsts([next(model.stream([2]))]) == [2]


def test_misuse_is_refused(endless):
    for prefetch in (-1, 0, 1025):
        with pytest.raises(pillion.InvalidRequest, match="prefetch"):
            endless.stream([1], prefetch=prefetch)
    with pytest.raises(pillion.InvalidRequest, match="stream"):
        endless.infer([1])


def test_ctrl_c_ends_the_wait_and_not_the_stream(gated, gate):
    stream = gated.stream([1, 2])
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
            next(stream)
    finally:
        signal.signal(signal.SIGINT, previous)
    gate.release(2)
    assert firsts(stream) == [1, 2]


def test_closing_ends_another_threads_wait(gated):
    stream = gated.stream([1])
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(list, stream)
        eventually(reading.running)
        stream.close()
        assert reading.result(PATIENCE) == []


def test_async_for_leaves_the_event_loop_free(gated, gate, endless, closed):
    async def read(stream):
        return firsts([part async for part in stream])

    async def main():
        waiting = asyncio.create_task(read(gated.stream([1, 2, 3])))
        async with endless.stream([0], prefetch=2) as stream:
            assert firsts([await anext(stream) for _ in range(200)]) == list(range(200))
        assert not waiting.done()
        gate.release(3)
        assert await waiting == [1, 2, 3]

        stream = gated.stream([4])
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(read(stream), 0.01)
        with pytest.raises(pillion.Cancelled):
            await anext(stream)

    asyncio.run(asyncio.wait_for(main(), PATIENCE))
    eventually(lambda: closed == [0])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_of_fork_leaves_its_parents_stream_alone(endless):
    stream = endless.stream([0])
    part = next(stream)

    def child():
        assert firsts([part]) == [0]
        with pytest.raises(pillion.Unavailable, match="fork"):
            next(stream)
        stream.close()

    in_a_child(child)()
    assert firsts(itertools.islice(stream, 20)) == list(range(1, 21))


def test_the_command_line_saves_each_part_and_shows_each_step(daemon, client, double):
    spec = ("float32", (-1, -1))

    @client.provide("rows", inputs={"x": spec}, outputs={"y": spec})
    def rows(x):
        yield from x[:, None]

    p = pillion.Pipeline("p")
    p.outputs(y=p.model("double")(x=p.model("rows")(x=p.input("x"))["y"])["y"])
    client.load(p)
    np.save(daemon.folder / "x.npy", np.array([[1], [2]], "float32"))
    with providing(client):
        shown = succeeded(daemon.run("infer", "p", "x.npy", "-o", "y.npy"))
    assert [np.load(daemon.folder / f"y.{part}.npy").item() for part in (0, 1)] == [2, 4]
    assert shown.count('step "double"') == 2
