"""Clients and daemons in other namespaces, as containers have them."""

import json
import os
import re
import shutil
import subprocess

import numpy as np
import pillion
import pytest
from harness import FIXTURES, PATIENCE, ROOT, assert_fails, succeeded
from harness import pillion as run

APART = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]


@pytest.fixture(autouse=True)
def _namespaces():
    if subprocess.run([*APART, "true"], capture_output=True).returncode:
        assert "CI" not in os.environ
        pytest.skip("this user cannot make namespaces")


def test_processes_whose_ids_the_daemon_cannot_see_each_have_their_own_quota(start, tmp_path):
    (tmp_path / "pillion.toml").write_text("quotas.process.connections = 1")
    daemon = start("builtin:identity", prefix=APART)
    with pillion.connect(daemon.socket) as client:
        model = client.model("identity")
        model.infer({"input": np.ones(1)})
        with pytest.raises(pillion.Overloaded, match="process"):
            pillion.connect(daemon.socket)
        status = json.loads(succeeded(daemon.run("status", "--json")))
        text = succeeded(daemon.run("status"))
    assert "(another container)" in text and re.search(rf" - +{os.getuid()} +0 ", text), text
    assert status["pid"] == 1 and [client["pid"] for client in status["clients"]] == [0, 0]


def test_a_container_has_a_quota_of_its_own(start, tmp_path):
    (tmp_path / "pillion.toml").write_text("quotas.container.connections = 1")
    daemon = start()
    with pillion.connect(daemon.socket):
        assert_fails(daemon.run("status"), "quotas.container.connections")
        succeeded(run("status", prefix=APART, env=daemon.environment))


@pytest.mark.parametrize("contained", ["daemon", "client"])
def test_root_in_another_container_is_no_operator(start, contained):
    config = f"--config={ROOT}/deploy/pillion.toml"
    daemon = start("builtin:identity", config, prefix=APART if contained == "daemon" else ())

    def as_root(*command):
        return run(*command, prefix=APART if contained == "client" else (), env=daemon.environment)

    succeeded(as_root("bench", "identity", "--shape=1", "--duration=1ms"))
    assert_fails(as_root("unload", "identity"), "user 0 in another container may not unload")
    assert_fails(as_root("load", "builtin:noop"), "user 0 in another container may not load")


def test_nor_can_it_offer_what_the_daemons_own_providers_do(start, tmp_path):
    (tmp_path / "pillion.toml").write_text(
        'users."*".load = true\nproviders.own.command = ["sleep", "600"]'
    )
    ports = {"x": ("float32", (1,))}
    with pillion.connect(start(prefix=APART).socket) as client:
        client.provide("other", inputs=ports, outputs=ports)(lambda x: x)
        with pytest.raises(pillion.PermissionDenied, match="another model's"):
            client.provide("own", inputs=ports, outputs=ports)(lambda x: x)


def test_another_containers_weights_must_lie_in_the_folder_that_both_see(
    start, tmp_path, monkeypatch
):
    shared, hidden, scratch = (tmp_path / name for name in ("shared", "hidden", "scratch"))
    for folder in (shared, hidden, scratch):
        folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    (tmp_path / "pillion.toml").write_text("users.root.load = true")
    daemon = start()
    shutil.copy(FIXTURES / "external.onnx", shared)
    weights = shared / "external.weights"
    weights.symlink_to(shutil.copy(FIXTURES / "external.weights", hidden))

    def load(hiding):
        hide = ["sh", "-c", 'mount -t tmpfs none "$0" && cp "$1" "$0" && shift && exec "$@"']
        prefix = [*APART, *hide, hiding, FIXTURES / "external.onnx"]
        return run("load", shared / "external.onnx", prefix=prefix, env=daemon.environment)

    assert_fails(load(hiding=hidden), "PermissionDenied", "external.weights")
    weights.unlink()
    shutil.copy(FIXTURES / "external.weights", shared)
    # Its own folder of that name is not the daemon's.
    assert_fails(load(hiding=shared), "PermissionDenied", "external.weights")
    succeeded(load(hiding=hidden))
    row = np.array([[1, 2, 3]], np.float32)
    assert daemon.infer("external", {"a": row, "b": row})[0]["mixed"].tolist() == [[19, -5]]

    assert list(scratch.rglob("external.weights"))
    daemon.process.terminate()
    assert daemon.process.wait(PATIENCE) == 0 and not list(scratch.glob("pillion-*"))
