"""Accidents that no request reports."""

import os
import shutil
import signal

import numpy as np
import pillion
import pytest
from harness import FIXTURES, eventually


def test_a_frozen_serving_process_is_replaced(daemon, client, double):
    frozen = daemon.serving()
    os.kill(frozen[0], signal.SIGSTOP)
    with pytest.raises(pillion.Error):
        pillion.connect(daemon.socket, timeout=0.1)
    eventually(lambda: daemon.serving() not in ([], frozen))
    daemon.wait_until_ready()
    assert double.infer({"x": [[1]]})["y"] == 2
    assert "did not answer" in client.status()["last_crash"]


@pytest.mark.parametrize("removed", ["file", "folder"])
def test_a_socket_that_is_removed_is_bound_again(start, tmp_path_factory, removed):
    socket = tmp_path_factory.mktemp("run") / "socket"
    start("--socket", socket, FIXTURES / "double.onnx")
    for _ in range(2):
        socket.unlink() if removed == "file" else shutil.rmtree(socket.parent)
        eventually(socket.exists)
        with pillion.connect(socket, timeout=10) as client:
            assert client.model("double").infer({"x": [[1]]})["y"] == 2


def test_a_session_sends_an_interrupted_run_once_more(daemon, client):
    session = pillion.InferenceSession(FIXTURES / "spin.onnx", socket=daemon.socket)
    outcomes = []
    session.run_async(None, {"n": np.array([2**62])}, lambda *told: outcomes.append(told), None)
    for restarts in range(2):
        eventually(lambda: client.status()["running"])
        assert not outcomes and client.status()["restarts"] == restarts
        killed = daemon.serving()
        os.kill(killed[0], signal.SIGKILL)
        eventually(lambda killed=killed: daemon.serving() not in ([], killed))
        daemon.wait_until_ready()
    eventually(lambda: outcomes)
    assert outcomes[0][-1], "the second interruption is an error"
    np.testing.assert_allclose(session.run(None, {"n": np.array([1])})[0], np.sin([1]), 1e-6)
