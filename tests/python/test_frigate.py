"""`pillion serve --frigate`, with detectors that follow Frigate's protocol."""

import json
import os
import signal
import socket
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from frigate_client import Detector, Refused, endpoint_of
from frigate_models import MODELS, dfine, expected, picture, yolov8, yolox
from harness import FIXTURES, PATIENCE, PILLION, Daemon, assert_fails, eventually, succeeded
from harness import pillion as run_pillion
from test_slow_loads import children

DETECTION = {"shape": [1, 3, 2, 2], "dtype": "uint8", "model_type": "yolox"}


def assert_sees(boxes, brightness):
    np.testing.assert_allclose(boxes, expected(brightness), atol=1e-4)


def assert_works(detector, brightness=0.9):
    assert_sees(detector.detect(picture(brightness)), brightness)


def status(daemon):
    return json.loads(succeeded(daemon.run("status", "--json")))


def in_flight(daemon):
    return sum(client["in_flight"] for client in status(daemon)["clients"])


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frigate")
    daemon = Daemon(folder, f"--frigate=ipc://{folder}/zmq")
    yield daemon.wait_until_listening()
    daemon.stop()


@pytest.fixture
def serve(start, tmp_path):
    def with_table(text="", address="ipc://zmq"):
        (tmp_path / "pillion.toml").write_text(f'[frigate]\naddress = "{address}"\n{text}')
        return start()

    return with_table


@pytest.fixture
def connect():
    detectors = []

    def connected(daemon, *arguments, shakes_hands=True, **keywords):
        detectors.append(detector := Detector(endpoint_of(daemon), *arguments, **keywords))
        if shakes_hands:
            detector.shake_hands()
        return detector

    yield connected
    for detector in detectors:
        detector.close()


# Boxes


@pytest.mark.parametrize("make", MODELS)
def test_each_type_of_model_gives_its_boxes(shared, connect, make):
    detector = connect(shared, make(), MODELS[make])
    assert_works(detector, 1)
    assert_works(detector, 0.625)
    assert not detector.detect(picture(1e-3))[:, 1].max() > 0.4


@pytest.mark.parametrize("address", ["ipc://zmq", "0"])
def test_16_detectors_with_two_models_of_one_name_carry_on_after_a_kill(serve, connect, address):
    daemon, kinds = serve("callers.load = true", address), [yolov8, dfine] * 8
    shades = np.linspace(0.6, 1, 16)

    def watch(detector, shade):
        for _ in range(10):
            assert_works(detector, shade)

    def recover(detector, shade):
        assert_sees(detector.recover(picture(shade)), shade)
        watch(detector, shade)

    with ThreadPoolExecutor(16) as pool:
        detectors = list(pool.map(lambda make: connect(daemon, make(), MODELS[make]), kinds))
        list(pool.map(watch, detectors, shades))
        models = daemon.models()
        assert [(it["requests"], len(it["clients"])) for it in models.values()] == [(80, 8)] * 2
        assert all(name.startswith("frigate-yolo-") for name in models)
        clients = status(daemon)["clients"]
        assert [it["answered"] for it in clients if it["name"] == "frigate"] == [160]

        os.kill(daemon.serving()[0], signal.SIGKILL)
        eventually(lambda: "restarting" in daemon.log.read_text())
        # They are back before any detector has sent them again.
        assert daemon.wait_until_ready().models().keys() == models.keys()
        list(pool.map(recover, detectors, shades))
    assert daemon.models().keys() == models.keys()


def test_detectors_share_a_batch_of_a_model_that_was_exported_for_one_picture(serve, connect):
    daemon = serve('settings = { max_batch = 4, max_wait = "60s" }')
    detectors, shades = [connect(daemon, yolov8(rows=1)) for _ in range(4)], [0.6, 0.7, 0.8, 0.9]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(assert_works, detectors, shades))
    (model,) = daemon.models().values()
    assert (model["requests"], model["batches"]) == (4, 1)


def test_a_detection_that_frigate_has_given_up_on_is_cancelled(serve, connect):
    daemon = serve('settings = { max_batch = 2, max_wait = "60s" }')
    detector = connect(daemon, yolov8())
    eventually(lambda: [it["state"] for it in daemon.models().values()] == ["ready"])
    detector.send_picture(picture(1))
    eventually(lambda: in_flight(daemon) == 1)
    detector.close()
    eventually(lambda: in_flight(daemon) == 0)
    assert [model["batches"] for model in daemon.models().values()] == [0]


# The life of a model


def test_a_handshake_does_not_wait_for_a_slow_load(serve, connect):
    daemon = serve()
    detector = connect(daemon, yolov8())
    assert_works(detector)
    (name,) = daemon.models()
    succeeded(daemon.run("unload", name))
    detector.send_picture(picture(1))
    assert not detector.socket.poll(200)

    # Loads of one name take turns, and this one's probe never ends.
    command = [PILLION, "load", FIXTURES / "until.onnx", f"--name={name}", "--max-batch=2"]
    with subprocess.Popen(command, env=daemon.environment) as ahead:
        try:
            eventually(lambda: children(daemon))
            os.kill(children(daemon)[0], signal.SIGSTOP)
            detector.connect()
            detector.shake_hands()
            detector.send_picture(picture(1))
            with pytest.raises(Refused, match="still loading"):
                detector.read_boxes()
        finally:
            ahead.kill()
    assert_works(detector)


def test_a_model_goes_once_no_detector_may_need_it(serve, connect):
    daemon = serve('unload_after = "1ms"')
    kept, left = connect(daemon, yolov8(), name="kept"), connect(daemon, yolox(), "yolox")
    assert_works(kept)
    assert_works(left)
    unknown = connect(daemon, b"", shakes_hands=False)
    unknown.ask({})
    left.close()
    unknown.send_picture(picture(1))
    assert not unknown.socket.poll(1200) and len(daemon.models()) == 2

    unknown.close()
    eventually(lambda: len(daemon.models()) == 1)
    assert_works(kept)

    kept.close()
    eventually(lambda: not daemon.models())


def test_a_model_that_a_restart_brought_back_goes_too(serve, connect):
    daemon = serve()
    detector = connect(daemon, yolov8())
    assert_works(detector)
    os.kill(daemon.serving()[0], signal.SIGKILL)
    eventually(lambda: "restarting" in daemon.log.read_text())
    assert daemon.wait_until_ready().models()
    detector.close()
    with (daemon.folder / "pillion.toml").open("a") as config:
        config.write('unload_after = "1ms"')
    daemon.process.send_signal(signal.SIGHUP)
    eventually(lambda: not daemon.models())


def test_a_detector_outlasts_the_sockets_file_and_the_whole_daemon(serve, connect, tmp_path):
    daemon, file = serve(), tmp_path / "zmq"
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    file.unlink()
    detector = connect(daemon, yolov8())
    assert_works(detector)
    daemon.process.terminate()
    assert daemon.process.wait(PATIENCE) == 0 and not file.exists()
    serve()
    assert_sees(detector.recover(picture(1)), 1)


# Refusals


def test_an_upload_over_tcp_takes_the_right_to_load(serve, connect):
    daemon = serve('[users."*"]\nload = true', address="0")
    detector = connect(daemon, yolox(), "yolox", shakes_hands=False)
    with pytest.raises(Refused, match=r"\[frigate.callers\] may not load"):
        detector.shake_hands()
    for content in yolox(), bytes(1 << 20):
        detector.content = content
        assert "may not load" in detector.upload()["error"]
    assert not daemon.models() and daemon.log.read_text().count("may not load") == 1


def test_an_upload_takes_the_right_to_its_name(serve, connect):
    daemon = serve('callers = { load = true, models = ["frigate-yolo-*"] }', address="0")
    assert_works(connect(daemon, yolov8()))
    with pytest.raises(Refused, match='may not use a model called "frigate-other-'):
        connect(daemon, yolov8(), name="other.onnx")


@pytest.mark.parametrize("size", [(1 << 20) + 1, 65 << 20])
def test_an_upload_has_a_limit(serve, connect, size):
    with pytest.raises(Refused, match="at most 1.0 MiB; raise `upload_size`"):
        connect(serve('upload_size = "1 MiB"'), bytes(size))


@pytest.mark.parametrize(
    ("content", "reason"),
    [(b"no model", "ONNX"), (b"", "has 0 bytes"), (FIXTURES / "external.onnx", "does not open")],
)
def test_an_upload_that_is_no_whole_model_is_refused(shared, connect, content, reason):
    content = content if isinstance(content, bytes) else content.read_bytes()
    # Not even its real path, as its name, leads to a model's weights.
    with pytest.raises(Refused, match=reason):
        detector = connect(shared, content, name=str(FIXTURES / "external.onnx"))
        detector.detect(picture(1))


@pytest.mark.parametrize(
    ("frames", "reason"),
    [
        ([b"{"], "in JSON"),
        ([b"\xff" * 5000], "at most 4096 bytes"),
        ([{}], "expected `model_request`"),
        ([{"model_data": True}], "second frame"),
        ([DETECTION], "second frame"),
        ([DETECTION, bytes(12), b"x"], "one or two frames"),
        ([DETECTION, *[b""] * 100], "one or two frames"),
        ([DETECTION, bytes(11)], "the picture"),
        ([DETECTION | {"shape": [1, 3, 1 << 62, 1 << 62]}, b"x"], "the picture"),
        ([DETECTION | {"shape": [1, 3, -2, 2]}, bytes(12)], "in JSON"),
        ([DETECTION | {"shape": [1, 3, 0, 2]}, b""], "three channels"),
        ([DETECTION | {"shape": [2, 3, 1, 2]}, bytes(12)], "one picture"),
        ([DETECTION | {"dtype": "object"}, bytes(12)], "uint8 or float32"),
        ([DETECTION | {"model_type": "ssd"}, bytes(12)], "set it to yolo-generic"),
        ([DETECTION, bytes(12)], "`input_dtype` in Frigate's `model`"),
    ],
)
def test_a_malformed_message_gets_an_error_and_harms_nobody(shared, connect, frames, reason):
    sender, other = connect(shared, yolov8()), connect(shared, yolov8())
    assert_works(sender)
    assert reason in sender.ask(*frames)["error"]
    assert_works(sender)
    assert_works(other)


@pytest.mark.parametrize("model_type", ["yolox", "yolonas", "rfdetr", "dfine"])
def test_a_wrong_model_type_gives_an_error_and_no_boxes(shared, connect, model_type):
    with pytest.raises(Refused, match="check `model_type`|orig_target_sizes"):
        connect(shared, yolov8(), model_type).detect(picture(1))


def test_a_peer_that_is_silent_or_no_zeromq_holds_up_nobody(shared, connect):
    with socket.socket(socket.AF_UNIX) as silent, socket.socket(socket.AF_UNIX) as other:
        for peer in silent, other:
            peer.settimeout(PATIENCE)
            peer.connect(str(shared.folder / "zmq"))
        other.sendall(b"GET / HTTP/1.1\r\n\r\n")
        while other.recv(1024):
            pass
        assert_works(connect(shared, yolov8()))
    eventually(lambda: "not ZeroMQ's" in shared.log.read_text())


def test_a_path_after_the_flag_is_not_taken_for_its_address():
    refusal = run_pillion("serve", "--frigate", "models")
    assert refusal.returncode == 2 and "ipc://PATH" in refusal.stderr


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ('settings.path = "a.onnx"', "takes no `path`"),
        ('upload_size = "3 GiB"', "at most 2.0 GiB"),
        ('address = "/run/zmq"', "ipc://PATH"),
    ],
)
def test_a_wrong_table_is_refused(tmp_path, line, reason):
    (tmp_path / "pillion.toml").write_text(f"[frigate]\n{line}")
    assert_fails(run_pillion("check", tmp_path / "pillion.toml"), reason)
