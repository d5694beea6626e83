"""The units, and the daemon's side of socket activation and readiness."""

import contextlib
import os
import shutil
import socket
import subprocess

import pytest
from containers import PATIENCE, PILLION, eventually, run


@pytest.fixture(autouse=True)
def _systemd(need):
    need(None if shutil.which("systemd-analyze") else "systemd")


@contextlib.contextmanager
def activated(folder, *flags):
    command = ["systemd-socket-activate", *flags, f"--setenv=NOTIFY_SOCKET={folder}/notify"]
    command += [f"--setenv=VIRTUAL_ENV={os.environ['VIRTUAL_ENV']}", PILLION, "serve"]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as process:
        try:
            eventually((folder / "socket").exists)
            yield process
        finally:
            process.kill()


def test_the_units_pass_verify_and_are_hardened(unpacked, tmp_path):
    for unit in (unpacked / "lib/systemd/system").iterdir():
        (tmp_path / unit.name).write_text(unit.read_text().replace("/usr/local", str(unpacked)))
    units = tmp_path / "pillion.service", tmp_path / "pillion.socket"
    variables = {**os.environ, "MANPATH": str(unpacked / "share/man")}
    verdict = run("systemd-analyze", "verify", *units, env=variables)
    assert verdict.stdout + verdict.stderr == ""
    # In tenths, where 100 is no hardening at all.
    run("systemd-analyze", "security", "--offline=yes", "--threshold=25", units[0])


def test_the_first_call_starts_it_and_it_is_ready_once_its_models_are(tmp_path):
    # The provider holds readiness back until the test lets it go.
    (tmp_path / "pillion.toml").write_text(
        f"""providers.late.command = ["{os.environ["VIRTUAL_ENV"]}/bin/python", "late.py"]"""
    )
    (tmp_path / "late.py").write_text(
        """import pillion
open("gate").read()
client, ports = pillion.connect(), {"x": ("float32", (1,))}
client.provide("late", inputs=ports, outputs=ports)(lambda x: x)
client.run_providers()"""
    )
    os.mkfifo(tmp_path / "gate")
    ready = PILLION, "status", "--ready", f"--socket={tmp_path}/socket"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(f"{tmp_path}/notify")
        with activated(tmp_path, f"--listen={tmp_path}/socket") as daemon:
            assert "late" in run(*ready, check=False).stderr
            with (tmp_path / "gate").open("w"), pytest.raises(BlockingIOError):
                manager.recv(64, socket.MSG_DONTWAIT)
            manager.settimeout(PATIENCE)
            assert manager.recv(64) == b"READY=1\n"
            run(*ready)
            daemon.terminate()
            assert manager.recv(64) == b"STOPPING=1\n"
            assert daemon.wait(PATIENCE) == 0
    assert (tmp_path / "socket").is_socket()


@pytest.mark.parametrize(
    "flag, words", [("--seqpacket", "`ListenStream=`"), ("--listen=@{}", "one socket")]
)
def test_other_sockets_are_refused(tmp_path, flag, words):
    kind = socket.SOCK_SEQPACKET if flag == "--seqpacket" else socket.SOCK_STREAM
    with (
        activated(tmp_path, flag.format(tmp_path), f"--listen={tmp_path}/socket") as daemon,
        socket.socket(socket.AF_UNIX, kind) as caller,
    ):
        eventually(lambda: caller.connect_ex(f"{tmp_path}/socket") == 0)
        assert words in daemon.communicate(timeout=PATIENCE)[1] and daemon.returncode == 1
