"""The gateway as a part of the daemon: one scheduler, one supervisor and one drain."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import repositories
import servers
from clients import Client, assert_same, floats
from servers import FIXTURES

DOUBLE = FIXTURES / "double.onnx"
IN_PAIRS = "max_batch_size: 2 dynamic_batching { max_queue_delay_microseconds: 60000000 }"
X = floats([1, 2, 3])


@pytest.fixture
def gateway(tmp_path):
    files = {"pairs/config.pbtxt": IN_PAIRS, "pairs/1/model.onnx": DOUBLE}
    repository = repositories.make(tmp_path, {**files, "double/1/model.onnx": DOUBLE})
    with servers.pillion(repository, "--slice=2s") as server:
        yield server


def status(server):
    return json.loads(server.run("status", "--json").stdout)


def waiting(server):
    return sum(it["in_flight"] for it in status(server)["clients"] if it["name"] == "gateway")


def test_network_and_native_requests_share_a_batch(gateway, tmp_path):
    np.save(tmp_path / "x.npy", 10 * X)
    with Client(gateway, "grpc") as client:
        wait = client.submit("pairs", {"x": X})
        native = gateway.run("infer", "pairs", tmp_path / "x.npy", "--output", tmp_path / "y.npy")
        assert native.returncode == 0, native.stderr
        assert_same(wait().as_numpy("y"), 2 * X)
        assert_same(np.load(tmp_path / "y.npy"), 20 * X)
        assert list(client.counts("pairs")) == [2, 1, 2]


def test_a_caller_that_leaves_frees_its_place_in_the_queue(gateway):
    with Client(gateway, "grpc") as client:
        call = client.real.async_infer("pairs", client.inputs(x=X), lambda result, error: None)
        gateway.wait_until(lambda: waiting(gateway) == 1)
        call.cancel()
        gateway.wait_until(lambda: waiting(gateway) == 0)
        assert list(client.counts("pairs")) == [0, 0, 0]


def test_sigterm_answers_what_was_accepted(gateway):
    with Client(gateway, "grpc") as client:
        wait = client.submit("pairs", {"x": X})
        gateway.wait_until(lambda: waiting(gateway) == 1)
        gateway.process.terminate()
        assert_same(wait().as_numpy("y"), 2 * X)
    assert gateway.process.wait(servers.STOP_SECONDS) == 0


def test_a_restart_keeps_the_ports_and_what_callers_loaded(gateway, protocol, tmp_path):
    repositories.make(tmp_path, {"later/3/model.onnx": DOUBLE})
    with Client(gateway, protocol) as client:
        client.load_model("later")
        client.unload_model("double")
    supervisor = gateway.process.pid
    child = Path(f"/proc/{supervisor}/task/{supervisor}/children").read_text().split()[0]
    os.kill(int(child), signal.SIGKILL)
    gateway.wait_until(lambda: not Path(f"/proc/{child}").exists())
    gateway.wait_until(lambda: gateway.run("status", "--ready").returncode == 0)
    with Client(gateway, protocol) as client:
        assert_same(client.infer("later", {"x": X}, model_version="3").as_numpy("y"), 2 * X)
        assert not client.is_model_ready("double")


def test_sighup_reads_the_repository_again(gateway, tmp_path):
    repositories.make(tmp_path, {"double/2/model.onnx": FIXTURES / "echo.onnx"})
    gateway.process.send_signal(signal.SIGHUP)
    with Client(gateway, "http") as client:
        gateway.wait_until(lambda: client.is_model_ready("double", "2"))
        assert_same(client.infer("double", {"x": X}).as_numpy("y"), X)
        assert not client.is_model_ready("double", "1")
