"""A slow load or check holds up nobody, and is not repeated."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pillion
import pytest
from harness import FIXTURES, PATIENCE, eventually


def children(daemon):
    (pid,) = daemon.serving()
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            parent = int((process / "stat").read_bytes().rsplit(b")", 1)[1].split()[1])
            if parent == pid and b"sandbox-load" in (process / "cmdline").read_bytes():
                found.append(int(process.name))
        except OSError:
            continue
    return found


def test_a_model_is_served_while_its_probe_never_ends(daemon, client):
    until = client.load(FIXTURES / "until.onnx", name="until")
    assert until.infer({"x": [[4096.375]]})["y"] == 1.5
    assert client.load(FIXTURES / "double.onnx").infer({"x": [[1]]})["y"] == 2
    assert children(daemon)
    client.unload("until")
    eventually(lambda: not children(daemon))


def test_a_verdict_is_kept_by_content_and_settings(start, tmp_path):
    def verdicts():
        return {it.name: it.stat().st_ino for it in (tmp_path / "cache").rglob("checks/*.json")}

    def load(path, **settings):
        daemon = start()
        with pillion.connect(daemon.socket) as client:
            model = client.load(path, name="m", **settings)
            assert model.infer({"x": [[1]]})["y"] == 2
        notes = daemon.models()["m"]["notes"]
        daemon.stop()
        return notes

    assert not load(FIXTURES / "double.onnx")
    first = verdicts()
    assert not load(shutil.copy(FIXTURES / "double.onnx", tmp_path / "copy.onnx"))
    assert len(first) == 1 and verdicts() == first

    (entry,) = (tmp_path / "cache").rglob("checks/*.json")
    entry.write_text("{")
    assert not load(FIXTURES / "double.onnx")
    load(FIXTURES / "double.onnx", batch=False)
    assert len(verdicts()) == 2


def test_a_file_that_is_served_is_not_read_again(daemon, client):
    def bytes_read():
        return int(Path(f"/proc/{daemon.serving()[0]}/io").read_text().split()[1])

    path = FIXTURES / "heavy.onnx"
    name, before = client.load(path).name, bytes_read()
    assert before >= path.stat().st_size
    with pillion.connect(daemon.socket) as other:
        assert other.load(path).name == name
    assert bytes_read() - before < path.stat().st_size / 16


@pytest.fixture
def stuck(daemon, tmp_path):
    """A process whose load is held up, as its child is stopped."""
    code = "import pillion, sys; pillion.connect().load(sys.argv[1], name='stuck')"
    environment = {**daemon.environment, "PILLION_QUIET": ""}
    command = [sys.executable, "-c", code, FIXTURES / "minilm.onnx"]
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as asker:
        try:
            eventually(lambda: children(daemon))
            os.kill(children(daemon)[0], signal.SIGSTOP)
            yield asker
        finally:
            asker.kill()


def test_a_load_passes_a_stuck_one_which_ends_with_its_asker(daemon, client, stuck):
    assert client.load(FIXTURES / "double.onnx").infer({"x": [[1]]})["y"] == 2
    assert "pillion: waiting for model" in stuck.stderr.readline()
    stuck.kill()
    eventually(lambda: "stuck" not in daemon.models() and not children(daemon))


def test_unload_ends_a_load(daemon, client, stuck):
    client.unload("stuck")
    assert stuck.wait(PATIENCE) == 1
    eventually(lambda: not children(daemon))


def test_loads_leave_descriptors_for_clients(start, tmp_path):
    daemon = start(prefix=["prlimit", "--nofile=128"])
    with pillion.connect(daemon.socket) as client:
        with pytest.raises(pillion.Overloaded, match="keeps .* for clients"):
            for number in range(128):
                client.load("builtin:identity", name=f"m{number}")
        others = [pillion.connect(daemon.socket) for _ in range(8)]
        for other in others:
            with other:
                assert other.model("m0").infer({"input": np.ones(1, np.float32)})["output"] == 1
