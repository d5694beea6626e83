"""Streams whose state the daemon keeps, on engines, providers and pipelines."""

import asyncio
import subprocess
import sys
import threading

import numpy as np
import pillion
import pytest
import voices
from harness import FIXTURES, PATIENCE, eventually, providing, succeeded

COLUMN = ("float32", (-1, 1))


@pytest.fixture
def total(client):
    return client.load(FIXTURES / "running_sum.onnx", name="total", state={"sum": "next"})


def add(sequence, x, **options):
    return sequence.infer([[x]], **options)["y"].item()


def test_64_voices_from_8_processes_get_their_own_answers_while_others_come_and_go(
    daemon, tmp_path, request
):
    def start(*arguments):
        command = [sys.executable, voices.__file__, *map(str, arguments)]
        process = subprocess.Popen(command, env=daemon.environment, stdout=subprocess.PIPE)
        request.addfinalizer(process.kill)
        return process

    length, killed = 1000, 0
    with pillion.connect(daemon.socket) as client:
        vad = client.load(voices.SILERO, state={"state": "stateN"})
        eventually(lambda: daemon.models()[vad.name]["max_batch"])
        steady = [start(8 * at, 8, length, tmp_path / f"{at}.npz") for at in range(8)]
        brief = voices.chunks(99, 5)
        (expected,) = voices.alone([brief])
        while killed < 8 and any(process.poll() is None for process in steady):
            with start(100, 4, length, tmp_path / "killed.npz") as doomed:
                assert doomed.stdout.readline() == b"streaming\n"
                doomed.kill()
                killed += 1
            with vad.sequence() as voice:
                speech = [voice.infer({"input": it, "sr": 16000})["output"].item() for it in brief]
                np.testing.assert_allclose(speech, expected, atol=1e-4)
        assert killed and [process.wait(PATIENCE) for process in steady] == [0] * 8
        eventually(lambda: daemon.models()[vad.name]["sequences"]["open"] == 0)

    streamed = [np.load(tmp_path / f"{at}.npz") for at in range(8)]
    expected = np.array(list(voices.alone(voices.chunks(seed, length) for seed in range(64))))
    assert 0.1 < (expected > 0.5).mean() < 0.9
    np.testing.assert_allclose(np.vstack([it["speech"] for it in streamed]), expected, atol=1e-4)
    assert max(it["batches"].max() for it in streamed) > 8


def test_every_kind_of_call_is_a_step(client, total):
    assert total.state == {"sum": "next"}
    x, y = client.empty((1, 1), "float32"), client.empty((1, 1), "float32")
    x[...] = 4
    with total.sequence(initial={"sum": [[100]]}) as sequence:
        assert [spec.name for spec in sequence.inputs + sequence.outputs] == ["x", "y"]
        first = sequence.submit({"x": [[1]]})
        assert asyncio.run(sequence.infer_async([[2]]))["y"].item() == 103
        prepared = sequence.prepare(x, out={"y": y})
        assert [list(prepared.run()), y.item(), first.result()["y"].item()] == [["y"], 107, 101]
        saved = sequence.infer([[0]], outputs=["next"])["next"]
        last = prepared.submit()
    assert last.result()["y"].item() == 111
    with pytest.raises(pillion.InvalidRequest, match="closed"):
        prepared.run()
    assert add(total.sequence({"sum": saved}), 1) == 108
    with pytest.raises(pillion.InvalidRequest, match=r"a dict with any of the state \['sum'\]"):
        total.sequence(saved)


def test_a_call_that_raises_in_the_client_leaves_the_state_as_it_was(client, total):
    sequence = total.sequence()
    with pytest.raises(pillion.InvalidRequest, match="its place"):
        add(sequence, 9, out={"y": np.empty((2, 2), np.float32)})

    async def cancel_once_answered():
        pending = sequence.submit([[9]])
        waiting = pending.__await__()
        if next(waiting, None) is not None:
            eventually(pending.done)
            with pytest.raises(asyncio.CancelledError):
                waiting.throw(asyncio.CancelledError())
            return 0
        return 9

    assert add(sequence, 1) == 1
    answered = asyncio.run(cancel_once_answered())
    assert add(sequence, 1) == 2 + answered


def test_a_provider_that_fails_or_is_late_leaves_the_state_as_it_was(client):
    go_on = threading.Event()

    @client.provide(
        "counter",
        inputs={"x": COLUMN, "sum": COLUMN},
        outputs={"y": COLUMN, "next": COLUMN},
        state={"sum": "next"},
        sequence_timeout=600,
        max_batch=4,
    )
    def counter(x, sum):
        if (x < 0).any():
            raise ValueError("negative")
        if (x == 9).any():
            go_on.wait(PATIENCE)
        return {"y": sum + x, "next": sum + x}

    with providing(client), client.model("counter").sequence() as sequence:
        assert add(sequence, 1) == 1
        with pytest.raises(pillion.ModelError, match="negative"):
            add(sequence, -1)
        with pytest.raises(pillion.DeadlineExceeded):
            add(sequence, 9, timeout=0.05)
        following = sequence.submit([[2]])
        go_on.set()
        assert following.result()["y"].item() == 3


def test_a_pipeline_keeps_the_state_of_its_steps(client, total):
    @client.provide("gate", inputs={"x": COLUMN}, outputs={"open": ("bool", (1,))})
    def gate(x):
        return {"open": x[0] != 7}

    @client.provide("check", inputs={"x": COLUMN}, outputs={"y": COLUMN})
    def check(x):
        if x.item() > 1000:
            raise ValueError("too large")
        return {"y": x}

    with providing(client):
        p = pillion.Pipeline("sums")
        x = p.input("x")
        first = total(x=x, when=p.model("gate")(x=x)["open"], otherwise={"y": x})["y"]
        p.outputs(y=p.model("check")(x=total(x=first, step="again")["y"])["y"])
        sums = client.load(p, sequence_timeout=60)
        assert sorted(sums.state) == ["again:sum", "total:sum"]
        one, other = sums.sequence(), sums.sequence({"again:sum": [[100]]})
        assert [add(one, 1), add(other, 1), add(one, 2)] == [1, 101, 4]
        # Both steps with state have run by the time that the last one fails.
        with pytest.raises(pillion.ModelError, match="too large"):
            add(one, 5000)
        # The first is skipped, and keeps its 3.
        assert [add(one, 7), add(one, 1)] == [11, 15]

        outer = pillion.Pipeline("outer")
        outer.outputs(y=sums(x=outer.input("x"))["y"])
        nested = client.load(outer).sequence()
        assert [add(nested, 1), add(nested, 2)] == [1, 4]

        client.load(FIXTURES / "running_difference.onnx", name="total", state={"sum": "next"})
        for sequence in (one, nested):
            with pytest.raises(pillion.NotFound, match=r"state .* is lost"):
                add(sequence, 1)


def test_a_pipeline_feeds_its_own_output_back(client):
    plain = client.load(FIXTURES / "running_sum.onnx")
    p = pillion.Pipeline("looped")
    p.outputs(y=plain(x=p.input("x"), sum=p.input("before"))["y"])
    sequence = client.load(p, state={"before": "y"}).sequence()
    assert [add(sequence, 1), add(sequence, 2)] == [1, 3]
    with pytest.raises(pillion.InvalidRequest, match='`state`: the model has no input "after"'):
        client.load(p, state={"after": "y"})


def test_what_streams_takes_no_state(client, total):
    def rows(x):
        yield from ({"row": row[None]} for row in x)

    specs = {"inputs": {"x": COLUMN}, "outputs": {"row": COLUMN}}
    with pytest.raises(pillion.InvalidRequest, match="takes no `state`"):
        client.provide("rows", **specs, state={"x": "row"})(rows)
    client.provide("rows", **specs)(rows)
    p = pillion.Pipeline("each")
    p.outputs(y=total(x=p.model("rows")(x=p.input("x"))["row"])["y"])
    with pytest.raises(pillion.InvalidRequest, match="streams, so it cannot keep state"):
        client.load(p)


def test_status_top_and_the_metrics_show_sequences(daemon, client):
    daemon.load(FIXTURES / "running_sum.onnx", "--name", "total", "--state", '{ sum = "next" }')
    sequences = [client.model("total").sequence() for _ in range(3)]
    assert add(sequences[0], 1) == 1
    sequences[2].close()
    counts = {"open": 2, "state_bytes": 4, "started": 3, "expired": 0}
    assert client.status()["models"][0]["sequences"] == counts
    assert counts in [it["sequences"] for it in client.status()["clients"]]
    assert "total: 2 open sequences, with 4 B of state" in succeeded(daemon.run("status"))
    screen = succeeded(daemon.run("top", "--once", "--interval", "10ms"))
    assert screen.partition("SEQUENCES OF")[2].splitlines()[1].split()[:2] == ["total", "2"]
