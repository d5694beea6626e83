"""How an operator unloads, tunes, swaps and finds the models of sessions."""

import concurrent.futures
import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import threading

import numpy as np
import pillion
import pytest
from harness import PATIENCE, PILLION, eventually, save, succeeded

X = {"x": np.ones((1, 1), np.float32)}
BRIEF = 'session_linger = "50ms"\n'
WEIGHTS = 4 << 20
SERVICE = """
import numpy, onnxruntime
session = onnxruntime.InferenceSession("current.onnx")

def app(environment, respond):
    y = session.run(None, {"x": numpy.ones((1, 1), numpy.float32)})[0]
    respond("200 OK", [])
    return [str(int(y.max())).encode()]
"""


def times(path, factor, output="y", width=1):
    path.parent.mkdir(parents=True, exist_ok=True)
    text = f"(float[N,1] x) => (float[N,{width}] {output}) {{ {output} = MatMul(x, w) }}"
    return save(path, text, w=np.full((1, width), factor, np.float32))


def factor(session):
    return session.run(None, X)[0].item()


@pytest.fixture
def configured(start, tmp_path):
    def start_with(text):
        (tmp_path / "pillion.toml").write_text(text)
        return start().wait_until_ready()

    return start_with


def test_a_model_goes_after_its_last_session_unless_a_client_has_loaded_it(configured, tmp_path):
    daemon = configured(BRIEF)
    paths = {name: times(tmp_path / f"{name}.onnx", n) for n, name in enumerate("abc", 2)}
    sessions = {n: pillion.InferenceSession(it, socket=daemon.socket) for n, it in paths.items()}
    second = pillion.InferenceSession(paths["a"], socket=daemon.socket)
    with pillion.connect(daemon.socket) as client:
        client.load(paths["b"])
    assert [factor(sessions[name]) for name in "abcccccc"] == [2, 3, *[4] * 6]
    del sessions["a"], sessions["b"], sessions["c"]
    eventually(lambda: set(daemon.models()) == {"a", "b"})
    assert [it["pid"] for it in daemon.models()["a"]["clients"]] == [os.getpid()]
    del second
    eventually(lambda: set(daemon.models()) == {"b"})


def test_a_session_gets_the_tuned_model_unless_its_answers_would_differ(configured, tmp_path):
    path = times(tmp_path / "file.onnx", 2)
    daemon = configured('models.tuned = { path = "file.onnx", max_batch = 7, instances = 2 }')
    plain = pillion.InferenceSession(path.read_bytes(), socket=daemon.socket)
    assert factor(plain) == 2
    assert {name: it["requests"] for name, it in daemon.models().items()} == {"tuned": 1}
    own = [
        pillion.InferenceSession(path, socket=daemon.socket, settings=settings)
        for settings in ({"onnxruntime": {"optimization": "none"}}, {"max_batch": 3})
    ]
    assert [factor(session) for session in own] == [2, 2]
    assert [it["requests"] for it in daemon.models().values()] == [1, 1, 1]


def test_a_swap_keeps_the_settings_and_says_who_stays_with_the_old_model(configured, tmp_path):
    old, new = times(tmp_path / "v1.onnx", 2), times(tmp_path / "v2.onnx", 3)
    daemon = configured('models.m = { path = "v1.onnx", max_batch = 7, instances = 2 }')
    session = pillion.InferenceSession(old, socket=daemon.socket)
    said = daemon.load(new, "--name", "m", "--max-batch", "5")
    assert "unless --reset-settings: instances" in said
    assert f"({os.getpid()}) go on with the old model" in said
    assert (daemon.models()["m"]["max_batch"], daemon.models()["m"]["instances"]) == (5, 2)
    assert factor(session) == 2
    assert "it replaces: instances, max_batch" in daemon.load(
        old, "--name", "m", "--reset-settings"
    )
    assert daemon.models()["m"]["max_batch"] == 32


def test_sessions_follow_a_name_through_swaps_and_a_crash_until_told_not_to(
    daemon, client, tmp_path
):
    first = times(tmp_path / "m.onnx", 2)
    session, handle = pillion.InferenceSession(first, socket=daemon.socket), client.load(first)
    for version in (3, 4):
        daemon.load(
            times(tmp_path / f"v{version}.onnx", version), "--name=m", "--sessions-follow=true"
        )
        assert [factor(session) for _ in range(8)] == [version] * 8
    with pytest.raises(pillion.NotFound):
        handle.infer(X)
    killed = daemon.serving()
    os.kill(killed[0], signal.SIGKILL)
    eventually(lambda: daemon.serving() not in ([], killed))
    daemon.wait_until_ready()
    later = pillion.InferenceSession(first, socket=daemon.socket)
    assert (factor(session), factor(later)) == (4, 4)

    assert "its inputs or outputs differ" in daemon.load(
        times(tmp_path / "z.onnx", 5, "z"), "--name=m"
    )
    assert (factor(session), factor(later)) == (2, 2)


def test_published_files_have_names_that_tell_them_apart(daemon, tmp_path):
    folders = [f"models--owner--{name}/snapshots/1f/onnx" for name in ("small", "large")]
    paths = [times(tmp_path / it / "model.onnx", n) for n, it in enumerate(folders, 2)]
    given = [*paths, *(times(tmp_path / "other.onnx", n).read_bytes() for n in (4, 5))]
    sessions = [pillion.InferenceSession(it, socket=daemon.socket) for it in given]
    assert factor(sessions[0]) == 2
    models = daemon.models()
    (hashed,) = set(models) - {"owner--small", "owner--large", "model"}
    assert hashed == "model-" + models[hashed]["hash"][:8]
    shown = succeeded(daemon.run("status"))
    assert f"owner--small: from {paths[0]}, hash {models['owner--small']['hash'][:12]}" in shown
    assert f"({os.getpid()}); last used " in shown


def test_ten_deploys_of_a_web_service_fail_no_request_and_leave_no_model(configured, tmp_path):
    daemon, stop, answers = configured(BRIEF), threading.Event(), []
    (tmp_path / "service.py").write_text(SERVICE)

    def deploy(version):
        times(tmp_path / "next.onnx", version, width=WEIGHTS).replace(tmp_path / "current.onnx")

    def call(port):
        while not stop.wait(0.01):
            with contextlib.closing(
                http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
            ) as link:
                link.request("GET", "/")
                answers.append(int(link.getresponse().read()))

    def resident_with_one_model():
        eventually(lambda: len(daemon.models()) == 1)
        return json.loads(succeeded(daemon.run("status", "--json")))["resident_bytes"]

    deploy(0)
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        gunicorn = (
            "-m",
            "gunicorn",
            "--workers=2",
            "--timeout=0",
            f"--bind=fd://{listener.fileno()}",
        )
        command = [PILLION, "run", "--", sys.executable, *gunicorn, "service:app"]
        how = {"cwd": tmp_path, "env": daemon.environment, "pass_fds": [listener.fileno()]}
        with subprocess.Popen(command, **how) as service:
            caller, sizes = pool.submit(call, listener.getsockname()[1]), []
            try:
                for version in range(11):
                    if version:
                        deploy(version)
                        service.send_signal(signal.SIGHUP)
                    eventually(lambda it=version: caller.done() or answers[-1:] == [it])
                    sizes.append(resident_with_one_model())
            finally:
                stop.set()
                concurrent.futures.wait([caller])
                service.terminate()
    caller.result()
    # Each model has 16 MiB of weights, and its working memory comes and goes.
    assert min(sizes[-3:]) < max(sizes[:3]) + 2 * 4 * WEIGHTS, sizes
