"""Python functions as models."""

import functools
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pillion
import pytest
from harness import PATIENCE, providing
from test_client_waiting import in_a_child

ROWS = ("float32", (-1, 2))
VALUES = ("float32", (-1,))
TEXTS = ("bytes", (-1,))


def provide(client, name, function, **options):
    client.provide(name, **{"inputs": {"x": ROWS}, "outputs": {"y": ROWS}, **options})(function)
    return client.model(name)


def test_a_function_is_described_and_served_like_any_model(client):
    @client.provide(
        "pair",
        inputs={"a": ROWS, "b/c:0": (np.int64, ())},
        outputs={"sum": ROWS, "count": ("int32", ())},
    )
    def pair(a, **others):
        return {"count": len(a), "sum": a + int(others["b/c:0"])}

    model = client.model("pair")
    assert [(spec.name, spec.dtype, spec.shape) for spec in model.inputs] == [
        ("a", "float32", (-1, 2)),
        ("b/c:0", "int64", ()),
    ]
    assert not model.streams and pair(np.zeros(3), **{"b/c:0": 1})["count"] == 3
    with providing(client):
        for rows in (1, 0, 300_000, 2):
            a = np.arange(2 * rows, dtype=np.float32).reshape(rows, 2)
            result = model.infer({"a": a, "b/c:0": 5})
            np.testing.assert_array_equal(result["sum"], a + 5, strict=True)
            assert (result["count"], result.stats.steps) == (rows, {})


def test_an_exception_reaches_only_the_request_that_caused_it(client, caplog):
    sizes = []

    def picky(x):
        sizes.append(len(x))
        if (x == 1).any():
            raise KeyError("no ones")
        if (x == 2).any():
            raise pillion.InvalidRequest("no twos")
        return -x

    model = provide(client, "picky", picky, max_batch=4, max_wait=60)
    with providing(client):
        pending = [model.submit([[value, value]]) for value in range(4)]
        with pytest.raises(pillion.ModelError, match="KeyError: 'no ones'"):
            pending[1].result()
        with pytest.raises(pillion.InvalidRequest, match="no twos"):
            pending[2].result()
        assert [pending[at].result()["y"].tolist() for at in (0, 3)] == [[[0, 0]], [[-3, -3]]]
    assert sizes[0] == 4
    assert {record.name for record in caplog.records} == {"pillion.provider"}
    assert 'raise KeyError("no ones")' in caplog.text and "no twos" not in caplog.text


def test_any_message_gets_through(client):
    def fail(x):
        raise ValueError("\udc80 é " + "long" * 1_000_000)

    model = provide(client, "fail", fail)
    with providing(client), pytest.raises(pillion.ModelError, match="ValueError: .*dc80 é long"):
        model.infer([[0, 0]])


def test_strings_share_a_batch(client):
    batches = []

    def shout(x):
        batches.append(x.tolist())
        return [text.decode().upper() for text in x]

    specs = {"inputs": {"x": TEXTS}, "outputs": {"y": TEXTS}}
    model = provide(client, "shout", shout, **specs, max_batch=3, max_wait=60)
    with providing(client):
        pending = [model.submit(["é\0", ""]), model.submit([b"abc"])]
        answers = [each.result()["y"].tolist() for each in pending]
    assert answers == [["É\0".encode(), b""], [b"ABC"]]
    assert batches == [["é\0".encode(), b"", b"abc"]]


def test_outputs_in_place_are_not_copied(client):
    arrays = {}

    def fill(x, out):
        arrays["y"] = out("y", (len(x) + 1, 2))
        arrays["y"][1:] = 2 * x
        return {"y": arrays["y"][1:], "x": x, "last": Last()}

    class Last:
        """Converted after the others were taken, so a copy of `y` would miss this."""

        def __array__(self, *arguments, **options):
            arrays["y"][1, 0] = -1
            return np.zeros((1, 2), np.float32)

    model = provide(client, "fill", fill, outputs={"y": ROWS, "x": ROWS, "last": ROWS})
    with providing(client):
        for rows in (1, 400_000, 1):
            result = model.infer(np.full((rows, 2), 3, np.float32))
            assert result["y"].shape == (rows, 2) and result["y"][0, 0] == -1
            assert (result["y"].flat[1:] == 6).all() and (result["x"] == 3).all()


def test_out_holds_nothing_of_an_earlier_callers_answer(client, daemon):
    def positive(x, out):
        y = out("y", x.shape)
        y[x > 0] = x[x > 0]
        return y

    provide(client, "positive", positive, inputs={"x": VALUES}, outputs={"y": VALUES})
    with providing(client):
        for x in [11, 22, 33, 44], [5, 0, 0, 0]:
            with pillion.connect(daemon.socket) as caller:
                assert caller.model("positive").infer(x)["y"].tolist() == x


def test_a_function_may_keep_its_inputs(client):
    kept = []

    def first(x):
        kept.append(x)
        return kept[0] + 0

    model = provide(client, "first", first, inputs={"x": VALUES}, outputs={"y": VALUES})
    with providing(client):
        assert [model.infer([x])["y"].item() for x in (1, 2, 3)] == [1, 1, 1]


@pytest.mark.parametrize("seed", range(3))
def test_whatever_is_kept_stays_as_it_was_and_takes_few_mappings(client, seed):
    random, kept = np.random.default_rng(seed), {}
    chance = [1, 0.3, 0.03][seed]

    def keep(x, out):
        y, number = np.negative(x, out=out("y", x.shape)), x[0, 0]
        if random.random() < chance:
            kept[number] = x[:, 1:]
        if random.random() < chance:
            kept[-number] = np.from_dlpack(y)
        if kept and random.random() < chance / 2:
            del kept[random.choice(list(kept))]
        if number % 7 == 0:
            raise pillion.InvalidRequest("no sevens")
        return {"y": y, "x": x}

    def mappings():
        return Path("/proc/self/maps").read_text().count("memfd:pillion")

    model, before = provide(client, "keep", keep, outputs={"y": ROWS, "x": ROWS}), mappings()
    with providing(client):
        for number in range(1, 400):
            x = np.full((200_000 if number % 97 == 0 else 1, 2), number, np.float32)
            if number % 7:
                result = model.infer(x)
                assert (result["x"] == x).all() and (result["y"] == -x).all()
            else:
                pytest.raises(pillion.InvalidRequest, model.infer, x)
        assert mappings() - before < 40
    assert kept and all((array == number).all() for number, array in kept.items())


def test_a_function_that_keeps_nothing_works_in_the_same_shared_memory(client):
    places = []

    def negate(x, out):
        y = np.negative(x[:], out=out("y", x.shape))
        places.append((x.ctypes.data, y.ctypes.data))
        return y

    model = provide(client, "negate", negate)
    with providing(client):
        for number in range(100):
            assert model.infer([[number, 0]])["y"][0, 0] == -number
        maps = Path("/proc/self/maps").read_text().splitlines()
    shared = {int(line.split("-")[0], 16) for line in maps if "memfd:pillion" in line}
    assert len(set(places)) == 1 and set(places[0]) <= shared


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_of_fork_keeps_its_arrays_too(client):
    context, children = multiprocessing.get_context("fork"), []
    go_on = context.Event()

    def check(x, y):
        go_on.wait(PATIENCE)
        os._exit(int(x[0, 0] + y[0, 0]))

    def forks(x, out):
        y = np.multiply(x, 10, out=out("y", x.shape))
        if not children:
            children.append(context.Process(target=check, args=(x, y)))
            children[0].start()
        return y

    model = provide(client, "forks", forks)
    with providing(client):
        assert [model.infer([[x, 0]])["y"][0, 0] for x in (1, 2)] == [10, 20]
    go_on.set()
    children[0].join(PATIENCE)
    assert children[0].exitcode == 11


def test_no_rows_are_answered_without_the_function(client):
    free, calls = ("float32", (-1, -1)), []

    def scale(x):
        calls.append(len(x))
        return {"y": x / x.max(), "wide": np.ones((len(x), 5), np.int8), "any": ["?"] * len(x)}

    outputs = {"y": free, "wide": ("int8", (-1, 5)), "any": ("bytes", None)}
    model = provide(client, "scale", scale, inputs={"x": free}, outputs=outputs, max_batch=4)
    with providing(client):
        result = model.infer(np.zeros((0, 3), np.float32))
        assert model.infer([[1, 2]])["y"].tolist() == [[0.5, 1]]
    assert [(array.dtype, array.shape) for array in result.values()] == [
        (np.float32, (0, 3)),
        (np.int8, (0, 5)),
        (object, (0,)),
    ]
    assert (result.stats.batch_reason, calls) == ("empty", [1])


def test_kept_arrays_stay_mapped_and_a_kept_out_refuses(daemon):
    kept = []

    def keep(x, out):
        kept.extend([x, out("y", x.shape), out])
        return x

    with pillion.connect(daemon.socket) as client:
        model = provide(client, "keep", keep)
        with providing(client):
            model.infer([[1, 2]])
    daemon.stop()
    del client, model
    gc.collect()
    x, y, out = kept
    y[...] = 7
    assert x.tolist() == [[1, 2]] and y.sum() == 14
    with pytest.raises(ValueError, match="read-only"):
        x[...] = 0
    with pytest.raises(pillion.ModelError, match="only while the function"):
        out("y", (1, 2))


class Foreign:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_outputs_are_converted_if_nothing_is_lost(client):
    expected = np.array([[1, 2], [3, 4]], np.float32)
    misaligned = np.frombuffer(b"\0" + expected.tobytes(), np.float32, offset=1).reshape(2, 2)
    forms = [
        expected.tolist(),
        expected.astype(np.uint8),
        expected.astype(">f4"),
        np.asfortranarray(expected),
        misaligned,
        Foreign(expected),
    ]
    model = provide(client, "forms", lambda x: forms[int(x[0, 0])])
    with providing(client):
        for at in range(len(forms)):
            np.testing.assert_array_equal(model.infer([[at, 0]])["y"], expected, strict=True)


def test_bad_outputs_are_the_models_error(client):
    cases = [
        ("expected a dict with the outputs .*got None", lambda x, out: None),
        ("expected a dict with the outputs .*got ndarray", lambda x, out: x),
        (r"outputs \[.y., .z.\], got \['y'\]", lambda x, out: {"y": x}),
        (r"got \['y', 'z', 'w'\]", lambda x, out: {"y": x, "z": x, "w": x}),
        (
            "output 'z': expected float32, got float64",
            lambda x, out: {"y": x, "z": np.ones((1, 2))},
        ),
        ("output 'z': expected numbers", lambda x, out: {"y": x, "z": "text"}),
        ('"z"', lambda x, out: {"y": x, "z": np.ones((1, 3), np.float32)}),
        ("it gave a generator", lambda x, out: (part for part in [x])),
        ('no output "w"', lambda x, out: out("w", (1, 2))),
        ("lengths of 0 or more", lambda x, out: out("y", (-1, 2))),
        ("at most", lambda x, out: out("y", (2**40, 2**40))),
    ]
    model = provide(
        client, "bad", lambda x, out: cases[int(x[0, 0])][1](x, out), outputs={"y": ROWS, "z": ROWS}
    )
    with providing(client):
        for at, (words, _) in enumerate(cases):
            with pytest.raises(pillion.ModelError, match=words):
                model.infer([[at, 0]])


def test_a_bad_offer_raises_where_it_is_made(client, double):
    async def waits(x):
        pass

    def same(x):
        return x

    cases = [
        ("async def", waits, {}),
        ("async def", functools.partial(waits), {}),
        ("expected a function", 3, {}),
        (r"inputs \['x'\] by keyword, but takes \(image\)", lambda image: image, {}),
        ("missing a required argument: 'scale'", lambda x, scale: x, {}),
        ("a dict of inputs", same, {"inputs": ["x"]}),
        ("input 'x': expected a type and a shape", same, {"inputs": {"x": "float32"}}),
        ("output 'y': expected a type such as", same, {"outputs": {"y": ("float33", (1,))}}),
        ("expected a shape", same, {"inputs": {"x": ("float32", (None, 2))}}),
        ("expected a shape", same, {"inputs": {"x": ("float32", (-2,))}}),
        ("expected a device", same, {"device": "tpu"}),
        ("max_bach", same, {"max_bach": 2}),
    ]
    for words, function, options in cases:
        with pytest.raises(pillion.InvalidRequest, match=words):
            provide(client, "bad", function, **options)
    with pytest.raises(pillion.Error, match="double"):
        provide(client, "double", same)
    with pytest.raises(pillion.InvalidRequest, match="no provider to run"):
        client.run_providers()


def test_a_provider_calls_models_and_finishes_that_when_stopped(client, double):
    inner = provide(client, "inner", lambda x: x + 1)

    def outer(x):
        client.stop_providers()
        for _ in range(20):
            x = inner.infer(x)["y"]
        return double.infer(x)["y"]

    pending = provide(client, "outer", outer).submit([[1, 2]])
    client.run_providers()
    assert pending.result()["y"].tolist() == [[42, 44]]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_an_offer_made_during_a_run_is_served_and_a_later_run_starts_afresh(client):
    for name in ("first", "second"):
        early = provide(client, name, lambda x: x)
        with providing(client):
            early.infer([[0, 0]])
            assert provide(client, f"{name}_late", lambda x: x + 1).infer([[0, 0]])["y"].sum() == 2
            with pytest.raises(pillion.InvalidRequest, match="running already"):
                client.run_providers()


def test_what_ends_one_provider_ends_the_run(client):
    provide(client, "other", lambda x: x)
    pending = provide(client, "exits", lambda x: sys.exit(3)).submit([[0, 0]])
    with pytest.raises(SystemExit, match="3"):
        client.run_providers()
    with pytest.raises(pillion.ModelError, match="SystemExit"):
        pending.result()

    provide(client, "unloaded", lambda x: x)
    client.unload("unloaded")
    with pytest.raises(pillion.NotFound):
        client.run_providers()
    assert not [thread for thread in threading.enumerate() if "pillion" in thread.name]


def test_closing_the_client_ends_the_run(client):
    model = provide(client, "same", lambda x: x)
    thread = threading.Thread(target=client.run_providers)
    thread.start()
    model.infer([[0, 0]])
    client.close()
    thread.join(PATIENCE)
    assert not thread.is_alive()


SCRIPT = """
import pillion, signal, sys

signal.signal(signal.SIGINT, signal.default_int_handler)
client, rows = pillion.connect(), ("float32", (-1, 2))

@client.provide("slow", inputs={"x": rows}, outputs={"y": rows})
def slow(x):
    print("working", flush=True)
    sys.stdin.readline()
    return x + 1

print("offered", flush=True)
client.run_providers()
print("returned")
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_providers_process_after_its_batch(daemon, client, number):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = subprocess.Popen([sys.executable, "-c", SCRIPT], env=daemon.environment, **pipes)
    try:
        assert process.stdout.readline() == "offered\n"
        pending = client.model("slow").submit([[1, 2]])
        assert process.stdout.readline() == "working\n"
        process.send_signal(number)
        assert process.communicate("\n", PATIENCE)[0] == "returned\n" and process.returncode == 0
        assert pending.result()["y"].tolist() == [[2, 3]]
    finally:
        process.kill()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_of_fork_leaves_its_parents_providers_alone(client):
    def forks(x, out):
        def child():
            assert x.tolist() == [[1, 2]]
            with pytest.raises(pillion.ModelError, match="fork"):
                out("y", x.shape)
            with pytest.raises(pillion.Unavailable, match="fork"):
                client.run_providers()
            client.close()

        in_a_child(child)()
        return x

    model = provide(client, "forks", forks)
    in_a_child(client.stop_providers)()
    with providing(client):
        assert [model.infer([[1, 2]])["y"].tolist() for _ in range(2)] == [[[1, 2]]] * 2


@pytest.mark.filterwarnings("ignore:.*fork")
def test_sigterm_still_ends_a_providers_forked_worker(client):
    context = multiprocessing.get_context("fork")

    def work(has_started):
        os.write(has_started, b".")
        for _ in range(100 * PATIENCE):
            time.sleep(0.01)

    def terminates(x):
        client.stop_providers()
        reader, writer = os.pipe()
        worker = context.Process(target=work, args=[writer])
        worker.start()
        os.read(reader, 1)
        worker.terminate()
        worker.join()
        return [[worker.exitcode, 0]]

    pending = provide(client, "terminates", terminates).submit([[0, 0]])
    client.run_providers()
    assert pending.result()["y"][0, 0] == -signal.SIGTERM
