import os
import shutil
import signal
from pathlib import Path

import pytest
from harness import FIXTURES, assert_fails, eventually, pillion, succeeded

# Every key of format version 1. This file must open in every later release.
VERSION_1 = (Path(__file__).parents[1] / "fixtures/pillion-v1.toml").read_text()


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_format_1_sets_everything(start, tmp_path, encoding, newline):
    folder = tmp_path / "etc"
    folder.mkdir()
    shutil.copy(FIXTURES / "lookup.onnx", folder)
    text = VERSION_1.replace("socket_group = 0", f"socket_group = {os.getgid()}")
    (folder / "pillion.toml").write_text(text, encoding, newline=newline)
    daemon = start("--config", folder / "pillion.toml", FIXTURES / "pair.onnx")
    succeeded(daemon.run("bench", "pair", "--duration", "1ms"))
    # Models load side by side.
    eventually(lambda: all(daemon.models()[name]["engine"] for name in ("embeddings", "nothing")))

    models = daemon.models()
    assert list(models) == ["embeddings", "nothing", "pair", "twice"]
    expected = {
        "max_batch": 16,
        "max_wait_us": 1500,
        "instances": 2,
        "pad": {"axis": 1, "buckets": [32, 64, 128]},
        "engine": "onnxruntime",
    }
    assert {key: models["embeddings"][key] for key in expected} == expected
    assert (models["pair"]["max_batch"], models["nothing"]["max_batch"]) == (4, None)
    assert "`precision` is not applied" in models["embeddings"]["notes"][0]
    assert "threads=1" in daemon.log.read_text() and "metrics=127" in daemon.log.read_text()
    assert '"weight":4' in succeeded(daemon.run("status", "--json"))


def test_the_socket_comes_from_the_flag_then_the_environment_then_the_file(tmp_path):
    # A file in the way makes the daemon name the path that it chose, and exit.
    for name in ("flag", "environment", "file"):
        (tmp_path / name).touch()
    (tmp_path / "pillion.toml").write_text('socket = "file"')
    plain = {key: value for key, value in os.environ.items() if key != "PILLION_SOCKET"}
    both = {**plain, "PILLION_SOCKET": "environment"}
    assert_fails(pillion("serve", "--socket", "flag", env=both, cwd=tmp_path), '"flag"')
    assert_fails(pillion("serve", env=both, cwd=tmp_path), '"environment"')
    assert_fails(pillion("serve", env=plain, cwd=tmp_path), '/file"', "not a socket")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[models.a]\n\nmax_bacth = 3", ["line 3", "`max_bacth`", "did you mean `max_batch`?"]),
        ("[models.a]\nmax-wait = '1ms'", ["line 2", "did you mean `max_wait`?"]),
        ("[models.a]\nmax_batch_size = 3", ["line 2", "did you mean `max_batch`?"]),
        ("[models.a]\nInstances = 3", ["line 2", "did you mean `instances`?"]),
        ("# ours\n[model.a]", ["line 2", "did you mean `models`?"]),
        ("[models.a.pad]\naxis = 1\nbukets = [8]", ["line 3", "did you mean `buckets`?"]),
        ("engine = 'onnx-runtime'", ["line 1", "did you mean `onnxruntime`?"]),
        ("[models.a]\nmax_wait = 2", ["line 2", '"2ms"']),
        ("[models.a]\nmax_wait = '2h'", ["line 2", "at most 60s"]),
        ("[models.a]\nlatency_target = 20", ["line 2", '"10ms"']),
        ("fast_lane = 'off'", ["line 1", "a boolean"]),
        ("[models.a]\nmax_batch = '8'", ["line 2", "a whole number from 1 to 65536"]),
        ("[models.a]\ninstances = -1", ["line 2", "from 1 to 64"]),
        ("[models.a]\nprecision = 'FP16'", ["line 2", "did you mean `fp16`?"]),
        ("devices = [0, 'gpu1']", ["line 1", "number or PCI address"]),
        ("\ncache_size = '2 gallons'", ["line 2", "2 gallons", '"2 GiB"']),
        ("cache_size = 20", ["line 1", "a size with its unit"]),
        ("socket_mode = 660", ["line 1", "in quotes", '"660"']),
        ("slice = 10", ["line 1", '"10ms"']),
        ("metrics = 'localhost'", ["line 1", "socket address"]),
        ("\n[groups.no-such-group]", ["line 2", "no group is called"]),
        ("[users.0]\nsee_other = true", ["line 2", "did you mean `see_others`?"]),
        ("[clients.a]\nweight = 0", ["line 2", "from 1 to 10000"]),
        ("[quotas]\nrequests = 5", ["line 2", "user, container, process"]),
        ("[models.a]\npath = a.onnx", ["line 2"]),
        ("[models.a]\n[models.a]", ["line 2", "duplicate"]),
        ("\n[models.a]\nmax_batch = 2", ["line 2", '"a" has no `path`']),
        ("new_key = 1\nversion = 2", ["line 2", "format version 1, got 2"]),
    ],
)
def test_a_fault_names_its_line_and_the_cure(tmp_path, text, words):
    (tmp_path / "pillion.toml").write_text(text)
    assert_fails(pillion("serve", "--socket", tmp_path / "s", cwd=tmp_path), "pillion.toml", *words)
    assert_fails(pillion("check", tmp_path / "pillion.toml"), *words)


@pytest.fixture
def others(tmp_path):
    """A configuration that runs a command, for the test to give to another user."""
    if os.geteuid() != 0:
        assert "CI" not in os.environ
        pytest.skip("only root can give a file away")
    (tmp_path / "pillion.toml").write_text('[providers.p]\ncommand = ["touch", "ran"]')
    return tmp_path / "pillion.toml"


@pytest.mark.parametrize("command", [["serve"], ["run", "true"]])
@pytest.mark.parametrize("theirs", ["file", "folder", "link", "target"])
def test_another_users_configuration_is_refused(others, tmp_path, command, theirs):
    if theirs in ("link", "target"):
        others.symlink_to(others.rename(tmp_path / "target"))
    os.chown(tmp_path if theirs == "folder" else others, 4001, -1, follow_symlinks=theirs != "link")
    variables = {"PILLION_SOCKET": f"{tmp_path}/socket", "XDG_RUNTIME_DIR": str(tmp_path)}
    result = pillion(*command, cwd=tmp_path, env={**os.environ, **variables})
    assert_fails(result, "user 4001", "--config", "PILLION_SAFE_DIRECTORY")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("word", ["--config=pillion.toml", "PILLION_SAFE_DIRECTORY", "SUDO_UID"])
def test_it_is_read_once_it_is_named_on_purpose(others, start, tmp_path, monkeypatch, word):
    os.chown(others, 4001, -1)
    if word.isupper():
        monkeypatch.setenv(word, "4001" if word == "SUDO_UID" else str(tmp_path))
    start(*([] if word.isupper() else [word]))
    eventually((tmp_path / "ran").exists)


def test_sighup_refuses_it_too(others, start, tmp_path):
    waiting = others.rename(tmp_path / "waiting")
    others.touch()
    daemon = start()
    os.chown(waiting, 4001, -1)
    waiting.rename(others)
    daemon.process.send_signal(signal.SIGHUP)
    eventually(lambda: "belongs to user 4001" in daemon.log.read_text())
    assert not (tmp_path / "ran").exists()


def test_the_cache_of_an_earlier_release_becomes_private(start, tmp_path):
    entry, outside = tmp_path / "cache/v1/key.checksum.mxr", tmp_path / "outside"
    entry.parent.mkdir(parents=True)
    for file in entry, outside:
        file.write_text("weights")
        file.chmod(0o644)
    entry.with_stem("link").symlink_to(outside)
    start().wait_until_ready()
    assert [file.stat().st_mode & 0o777 for file in (entry, outside)] == [0o600, 0o644]
