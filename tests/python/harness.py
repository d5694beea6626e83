"""Drives the installed `pillion` program as a user would."""

import contextlib
import http.client
import json
import os
import re
import signal
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from make_models import build

ROOT = Path(__file__).resolve().parents[2]
PILLION = os.environ.get("PILLION", ROOT / ".venv/bin/pillion")
FIXTURES = ROOT / ".cache/fixtures"
MIGRAPHX_RUN = os.environ.get("MIGRAPHX_RUN", ROOT / ".cache/migraphx/run")
PATIENCE = 300


def pillion(*arguments, prefix=(), **options):
    command = [*prefix, PILLION, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **options)


def succeeded(result):
    assert result.returncode == 0, result.stderr
    return result.stdout


def assert_fails(result, *words):
    assert result.returncode == 1, result.stdout + result.stderr
    assert all(word in result.stderr for word in words), result.stderr


def eventually(holds):
    deadline = time.monotonic() + PATIENCE
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.002)


@contextlib.contextmanager
def providing(client):
    """Runs the client's providers meanwhile, and raises what ended them."""
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(client.run_providers)
        try:
            yield
        finally:
            client.stop_providers()
            run.result(PATIENCE)


def thread_states(pid):
    try:
        threads = list(Path(f"/proc/{pid}/task").iterdir())
    except OSError:
        return []
    states = []
    for thread in threads:
        with contextlib.suppress(OSError):
            states.append((thread / "stat").read_text().rpartition(") ")[2][0])
    return states


def save(path, text, **weights):
    onnx.save(build(text, {name: np.asarray(value) for name, value in weights.items()}), path)
    return path


def direct(model):
    """ONNX Runtime in this process, as a function from inputs to outputs by name."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(model, options)
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(None, feeds), strict=True))


def assert_agree(actual, expected, tolerance=1e-5):
    assert list(actual) == list(expected)
    for name, array in expected.items():
        np.testing.assert_allclose(actual[name], array, tolerance, tolerance, strict=True)


class Daemon:
    def __init__(self, folder, *arguments, prefix=(), program=PILLION, slice="2s"):
        self.folder = folder
        self.socket = folder / "socket"
        self.environment = {**os.environ, "PILLION_SOCKET": str(self.socket)}
        self.environment["PILLION_CACHE_DIR"] = str(folder / "cache")
        self.log = Path(tempfile.mkdtemp(dir=folder)) / "log"
        with self.log.open("w") as log:
            # With a long slice, no batch's size depends on how fast the machine is.
            command = [*prefix, program, "serve", "--slice", slice, *arguments]
            self.process = subprocess.Popen(command, stderr=log, env=self.environment, cwd=folder)

    def wait_until_listening(self):
        deadline = time.monotonic() + PATIENCE
        while "listening" not in self.log.read_text():
            assert self.process.poll() is None and time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.01)
        return self

    def serving(self):
        """The process that serves, or none while there is none."""
        if self.process.poll() is not None:
            return []
        children = Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children")
        return [int(pid) for pid in children.read_text().split()[:1]]

    def stop(self):
        serving = self.serving()
        self.process.kill()
        self.process.wait()
        # Its sockets close with its last thread.
        eventually(lambda: all(thread_states(pid) in ([], ["Z"]) for pid in serving))
        assert "panicked" not in self.log.read_text()

    def run(self, *arguments):
        return pillion(*arguments, env=self.environment, cwd=self.folder)

    def fetch(self, path, body=None, headers=None):
        """The status and text of one request below /v2, for a daemon with `--http 0`."""
        eventually(lambda: re.search(r"http=\S+\s", self.log.read_text()))
        address = re.search(r"http=(\S+)", self.log.read_text())[1]
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        with contextlib.closing(http.client.HTTPConnection(address, timeout=PATIENCE)) as link:
            link.request("GET" if body is None else "POST", f"/v2{path}", body, headers or {})
            response = link.getresponse()
            return response.status, response.read().decode()

    def wait_until_ready(self):
        eventually(lambda: self.run("status", "--ready").returncode == 0)
        return self

    def load(self, path, *flags):
        return succeeded(self.run("load", path, *flags))

    @contextlib.contextmanager
    def stopped(self):
        """Nothing is answered meanwhile."""
        (pid,) = self.serving()
        os.kill(pid, signal.SIGSTOP)
        eventually(lambda: set(thread_states(pid)) == {"T"})
        try:
            yield
        finally:
            os.kill(pid, signal.SIGCONT)

    def models(self):
        status = json.loads(succeeded(self.run("status", "--json")))
        return {model["name"]: model for model in status["models"]}

    def infer(self, model, feeds):
        return self.infer_at_once(model, [feeds])[0]

    def infer_at_once(self, model, requests):
        """One process for each request. Gives each one's outputs and stats."""
        with tempfile.TemporaryDirectory(dir=self.folder) as folder:
            processes = []
            for number, feeds in enumerate(requests):
                inputs, outputs = f"{folder}/in{number}.npz", f"{folder}/out{number}.npz"
                np.savez(inputs, **feeds)
                command = [PILLION, "infer", model, inputs, "--output", outputs, "--json"]
                pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
                processes.append(
                    (subprocess.Popen(command, env=self.environment, **pipes), outputs)
                )
            answers = []
            for process, outputs in processes:
                report, errors = process.communicate(timeout=PATIENCE)
                assert process.returncode == 0, errors.decode()
                with np.load(outputs) as arrays:
                    answers.append((dict(arrays), json.loads(report)["stats"]))
            return answers


def sentence(random, tokens, rows=1):
    """Inputs for MiniLM."""
    ids = random.integers(1000, 30000, (rows, tokens))
    ids[:, 0], ids[:, -1] = 101, 102
    return {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "token_type_ids": np.zeros_like(ids),
    }
