"""Priorities and timeouts, with requests that wait behind one which holds the model."""

import contextlib
import os
import time

import gevent
import pytest
from clients import strings
from differences import UNAVAILABLE

PASS = {"IN": strings([""])}


@pytest.fixture
def held(grpc, tmp_path):
    @contextlib.contextmanager
    def hold():
        os.mkfifo(tmp_path / "gate")
        wait = grpc.submit("gate", {"IN": strings([str(tmp_path / "gate")])})
        # This opens once the model has opened the other end.
        with open(tmp_path / "gate", "w"):
            yield
        wait()

    return hold


def let_requests_arrive():
    """Neither server tells of its queue. The HTTP client sends only while gevent runs."""
    gevent.sleep(0.2)
    time.sleep(0.2)


@pytest.mark.parametrize("priorities", [(3, 0), (0, 1)])
def test_priority_1_is_the_highest_and_0_the_default(server, client, held, priorities):
    with held():
        # Triton takes the next batch out of the queue while one runs.
        waits = [client.submit("gate", PASS)] if server.name == "triton" else []
        for priority in priorities:
            let_requests_arrive()
            waits.append(client.submit("gate", PASS, priority=priority))
        let_requests_arrive()
    *_, low, high = (wait().as_numpy("TURN").item() for wait in waits)
    assert high < low


def test_timeout_is_in_microseconds(client, held):
    with held():
        # The first is out of the queue at once, as above.
        patient = [client.submit("gate", PASS, timeout=60_000_000) for _ in range(3)]
        let_requests_arrive()
        hasty = client.submit("gate", PASS, timeout=60_000)
        let_requests_arrive()
    with client.refused(UNAVAILABLE):
        hasty()
    assert all(wait().as_numpy("TURN").shape == (1, 1) for wait in patient)
