"""Metrics, probes, `pillion top`, logs and the trace, as an operator uses them."""

import fcntl
import json
import os
import pty
import re
import resource
import select
import shutil
import signal
import struct
import subprocess
import termios
import urllib.error
import urllib.request

import numpy as np
import pillion
import pytest
from harness import FIXTURES, PATIENCE, PILLION, assert_fails, eventually, succeeded

ODD_NAME = 'cam "1"\\ \x1b[2J\né'
ROWS = np.ones((3, 4), np.float32)


def get(daemon, path):
    address = re.search(r"metrics=(\S+)", daemon.log.read_text())[1]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(f"http://{address}{path}", timeout=PATIENCE) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def samples(daemon):
    lines = get(daemon, "/metrics")[1].splitlines()
    pairs = (line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
    return {name: float(value) for name, value in pairs}


def call(daemon, name, times=1):
    with pillion.connect(daemon.socket, name=name) as client:
        for _ in range(times):
            client.model("double").infer({"x": ROWS})


@pytest.fixture
def watched(start):
    return start(FIXTURES / "double.onnx", "--metrics", "127.0.0.1:0")


def test_metrics_count_each_model_client_and_device(watched):
    call(watched, "web", times=5)
    call(watched, "web", times=2)
    found, model = samples(watched), '{model="double",device="cpu"}'
    web = f'{{client="web",uid="{os.getuid()}"}}'
    assert found["pillion_model_requests_total" + model] == 7
    assert found["pillion_model_batch_rows_sum" + model] == 21
    buckets = [found[f'pillion_model_batch_rows_bucket{model[:-1]},le="{n}"}}'] for n in (2, 4)]
    assert buckets == [0, 7]
    assert found["pillion_model_queue_seconds_count" + model] == 7
    assert found["pillion_client_requests_total" + web] == 7
    assert found["pillion_client_copied_bytes_total" + web] == 7 * 2 * ROWS.nbytes
    assert found["pillion_client_compute_seconds_total" + web] > 0
    assert found['pillion_device_busy_seconds_total{device="cpu"}'] > 0
    assert found['pillion_model_memory_bytes{model="double"}'] > 0


def test_metrics_count_sequences(watched):
    with pillion.connect(watched.socket, name="voices") as client:
        model = client.load(FIXTURES / "running_sum.onnx", name="total", state={"sum": "next"})
        model.sequence().close()
        with model.sequence() as sequence:
            sequence.infer([[1]])
            found = samples(watched)
    of_model = ["sequences", "state_bytes", "sequences_started_total", "sequences_expired_total"]
    assert [found[f'pillion_model_{name}{{model="total"}}'] for name in of_model] == [1, 4, 2, 0]
    assert found[f'pillion_client_sequences{{client="voices",uid="{os.getuid()}"}}'] == 1


def test_metrics_pass_promtool_whatever_clients_call_themselves(watched):
    if not shutil.which("promtool"):
        assert "CI" not in os.environ
        pytest.skip("promtool is not installed")
    call(watched, ODD_NAME)
    with pillion.connect(watched.socket) as client:
        client.load("builtin:noop", name='a "model"\\')
    text = get(watched, "/metrics")[1]
    result = subprocess.run(
        ["promtool", "check", "metrics"], input=text, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_client_labels_are_bounded_and_lose_no_count(watched):
    for number in range(300):
        call(watched, f"client-{number}")
    counts = [n for name, n in samples(watched).items() if "client_requests_total" in name]
    assert len(counts) <= 129 and sum(counts) == 300


def test_probes_follow_a_restart(watched):
    eventually(lambda: get(watched, "/ready") == (200, "ready\n"))
    assert get(watched, "/live")[0] == 200 and get(watched, "/other")[0] == 404
    (pid,) = watched.serving()
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: watched.serving() not in ([], [pid]))
    assert samples(watched)["pillion_restarts_total"] == 1
    eventually(lambda: get(watched, "/ready")[0] == 200)


def test_a_metrics_address_that_is_taken_is_named(watched):
    address = re.search(r"metrics=(\S+)", watched.log.read_text())[1]
    assert_fails(watched.run("serve", "--socket", "other", "--metrics", address), address)
    assert not (watched.folder / "other").exists()


def test_top_shows_who_is_busy_and_leaves_the_terminal_as_it_was(watched):
    command = [PILLION, "bench", "double", "--shape", "1,4", "--duration", "300s"]
    with subprocess.Popen(command, env=watched.environment) as bench:
        try:
            eventually(lambda: watched.models()["double"]["requests"] > 0)
            with pillion.connect(watched.socket, name=ODD_NAME):
                text = succeeded(watched.run("top", "--interval", "300ms"))
        finally:
            bench.kill()
    assert "\x1b" not in text
    assert re.search(r"^double +ready .* \d+% +[1-9]\d* ", text, re.MULTILINE), text
    assert re.search(rf"COPIED/S\npillion +{bench.pid} ", text), text

    near, far = pty.openpty()
    fcntl.ioctl(far, termios.TIOCSWINSZ, struct.pack("4H", 30, 120, 0, 0))
    before, shown = termios.tcgetattr(far), b""
    ends = {"stdin": far, "stdout": far, "start_new_session": True}
    with subprocess.Popen([PILLION, "top"], env=watched.environment, **ends) as top:
        while b"CLIENT" not in shown:
            assert select.select([near], [], [], PATIENCE)[0]
            shown += os.read(near, 1 << 16)
        os.write(near, b"q")
        assert top.wait(PATIENCE) == 0
    assert b"double" in shown and termios.tcgetattr(far) == before
    os.close(near), os.close(far)


def test_each_line_of_a_json_log_is_an_object(start):
    daemon = start(FIXTURES / "double.onnx", "--log-format", "json")
    call(daemon, "web")
    lines = [json.loads(line) for line in daemon.log.read_text().splitlines()]
    assert any(line.get("model") == "double" and "ready" in line["message"] for line in lines)
    assert all({"timestamp", "level", "message"} <= set(line) for line in lines)


def test_a_trace_has_each_batch_inside_its_request_across_a_crash(start, tmp_path):
    trace = tmp_path / "trace.json"
    daemon = start(FIXTURES / "double.onnx", "--trace", trace)
    call(daemon, ODD_NAME, times=2)
    eventually(lambda: trace.read_text().count('"ph":"e"') == 4)
    (pid,) = daemon.serving()
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: daemon.serving() not in ([], [pid]))
    call(daemon, "web")
    daemon.process.terminate()
    assert daemon.process.wait(PATIENCE) == 0

    events = json.loads(trace.read_text())
    batches = [event for event in events if event["ph"] == "X"]
    assert [(batch["name"], batch["args"]["rows"]) for batch in batches] == [("double", 3)] * 3
    starts, ends = (
        [e["ts"] for e in events if e["ph"] == phase and e["name"] != "queued"] for phase in "be"
    )
    for begin, batch, end in zip(starts, batches, ends, strict=True):
        assert begin <= batch["ts"] <= batch["ts"] + batch["dur"] <= end + 0.01


def test_a_thousand_clients_are_served_under_the_usual_descriptor_limit(start):
    daemon = start("builtin:identity", prefix=["prlimit", "--nofile=1024:"])
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    clients = [pillion.connect(daemon.socket) for _ in range(1000)]
    for number, client in enumerate(clients):
        x = client.empty((1,), "int32")
        x[0] = number
        assert client.model("identity").infer({"input": x})["output"][0] == number
    assert len(json.loads(succeeded(daemon.run("status", "--json")))["clients"]) == 1001
    for client in clients:
        client.close()
