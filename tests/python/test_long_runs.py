"""Runs that take long or never end, and what they leave for others."""

import numpy as np
import pillion
import pytest
from harness import (
    FIXTURES,
    PATIENCE,
    assert_agree,
    direct,
    eventually,
    sentence,
    succeeded,
)

ENDLESS = {"n": np.array([2**62])}


@pytest.fixture
def daemon(start):
    return start(slice="10ms")


@pytest.fixture
def spin(client):
    return client.load(FIXTURES / "spin.onnx", name="spin", run_timeout="1h")


def running(client):
    return [run["model"] for run in client.status()["running"]]


def test_other_models_answer_beside_an_endless_run(daemon, client, spin, double):
    pending = spin.submit(ENDLESS)
    eventually(lambda: running(client) == ["spin"])
    with pillion.connect(daemon.socket) as other:
        for rows in (33, 1):
            x = np.ones((rows, 2), np.float32)
            answer = other.model("double").infer({"x": x}, timeout=PATIENCE)
            np.testing.assert_array_equal(answer["y"], x + x)
    assert not pending.done()


def test_status_and_top_show_what_runs_and_for_whom(daemon, client, spin):
    with pillion.connect(daemon.socket, name="speaker") as speaker:
        pending = speaker.model("spin").submit(ENDLESS)
        eventually(lambda: running(client) == ["spin"])
        for command in (["status"], ["top", "--once"]):
            table = succeeded(daemon.run(*command)).split("RUNNING")[1].splitlines()
            assert table[1].split()[:3] == ["spin", "cpu", "speaker"]
        assert not pending.done()


@pytest.mark.parametrize("end", ["cancel", "timeout", "close", "unload"])
def test_a_run_that_nobody_waits_for_is_stopped(daemon, client, spin, end):
    with pillion.connect(daemon.socket) as caller:
        pending = caller.model("spin").submit(ENDLESS, timeout=2 if end == "timeout" else None)
        eventually(lambda: running(client) == ["spin"] or pending.done())
        if end == "cancel":
            pending.cancel()
        elif end == "close":
            caller.close()
        elif end == "unload":
            client.unload("spin")
        with pytest.raises(pillion.Error):
            pending.result()
    eventually(lambda: not running(client))
    assert client.status()["restarts"] == 0
    if end != "unload":
        np.testing.assert_allclose(spin.infer({"n": [1]})["y"], np.sin([1]), 1e-6)


def test_a_lone_request_of_many_rows_is_not_cut_into_small_batches(client, double):
    x = np.arange(400_000, dtype=np.float32).reshape(-1, 2)
    answers = [double.infer({"x": x}) for _ in range(4)]
    np.testing.assert_array_equal(answers[-1]["y"], x + x)
    assert max(answer.stats.batch_size for answer in answers) > 1000


def test_a_max_batch_that_is_set_still_cuts(client):
    model = client.load(FIXTURES / "double.onnx", max_batch=32)
    assert model.infer({"x": np.ones((1000, 2), np.float32)}).stats.batch_size <= 32


def test_a_model_keeps_to_its_threads(daemon, client):
    client.load(FIXTURES / "heavy.onnx", name="heavy", threads=1)
    assert daemon.models()["heavy"]["threads"] == 1


def test_sentences_are_padded_with_no_setting_and_keep_their_answers(daemon, client):
    path, random = FIXTURES / "minilm.onnx", np.random.default_rng(1)
    model, alone = client.load(path, name="minilm"), direct(path)
    eventually(lambda: daemon.models()["minilm"]["pad"])
    requests = [sentence(random, tokens) for tokens in range(5, 21)]
    requests[7]["attention_mask"][:] = 0
    for _ in range(3):
        for request, pending in [(it, model.submit(it)) for it in requests]:
            assert_agree(dict(pending.result()), alone(request), 1e-4)


def test_a_model_with_no_mask_is_not_padded(daemon, double):
    assert daemon.models()["double"]["pad"] is None


@pytest.fixture
def hungry(client):
    return client.load(FIXTURES / "hungry.onnx", batch=False)


def test_working_memory_is_given_back_when_idle(client, hungry):
    before = client.status()["resident_bytes"]
    assert hungry.infer({"n": [2**27]})["y"] == 1
    eventually(lambda: client.status()["resident_bytes"] < before + 2**27)


def test_a_run_that_cannot_fit_in_memory_is_refused(client, hungry):
    with pytest.raises(pillion.Overloaded, match="give the daemon more memory"):
        hungry.infer({"n": [2**41]})
    assert hungry.infer({"n": [2**20]})["y"] == 1
    assert client.status()["restarts"] == 0
