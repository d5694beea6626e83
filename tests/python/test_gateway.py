"""What callers over TCP reach, and how their JSON is read. tests/compat has the real clients."""

import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pillion
import pytest
from harness import FIXTURES, ROOT, Daemon, eventually

DOUBLE = FIXTURES / "double.onnx"


def place(source, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, path)
    return path


def request(data, shape=None, datatype="FP32", names=("x",), **rest):
    tensor = {"datatype": datatype, "shape": shape or list(np.shape(data)), "data": data}
    return {"inputs": [{"name": name, **tensor} for name in names], **rest}


def answer(daemon, model, body):
    status, text = daemon.fetch(f"/models/{model}/infer", body)
    assert status == 200, text
    return json.loads(text)["outputs"][-1]["data"]


def refusal(daemon, path, body=None, headers=None):
    status, text = daemon.fetch(path, body, headers)
    return status, json.loads(text)["error"]


def load_worker(daemon, model):
    return daemon.fetch("/workers/migraphx/load", {"model": str(model)})


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gateway")
    place(DOUBLE, folder / "repository/twice/1/model.onnx")
    (folder / "pillion.toml").write_text(
        '[gateway]\nhosts = ["*.example.org"]\nworker_folders = ["workers"]'
    )
    daemon = Daemon(folder, "repository", "builtin:identity", "--http=0")
    yield daemon.wait_until_listening().wait_until_ready()
    daemon.stop()


# Files


def test_a_worker_comes_from_a_repository_or_a_folder_that_the_operator_names(gateway):
    folder = gateway.folder
    for model in "repository/twice/1/model.onnx", place(DOUBLE, folder / "workers/a.onnx"):
        status, endpoint = load_worker(gateway, model)
        assert status == 200 and answer(gateway, endpoint, request([1, 2])) == [2, 4]

    place(DOUBLE, folder / "workers-too/a.onnx")
    for outside in "workers-too/a.onnx", "workers-too/absent.onnx", "workers/../workers-too/a.onnx":
        status, message = load_worker(gateway, folder / outside)
        assert status == 403 and "worker_folders" in message


def test_with_no_folder_named_there_is_no_worker(start):
    assert load_worker(start(DOUBLE, "--http=0"), DOUBLE)[0] == 403


@pytest.mark.parametrize("linked", ["external.onnx", "external.weights"])
def test_no_link_leads_a_worker_out_of_its_folders(gateway, linked):
    folder = gateway.folder / "workers" / linked
    for name in "external.onnx", "external.weights":
        place(FIXTURES / name, folder / name)
    model, link = folder / "external.onnx", folder / linked
    inside = link.rename(folder / "blob")
    link.symlink_to(place(inside, gateway.folder / "private" / linked))
    status, message = load_worker(gateway, model)
    assert status == 400 and "worker_folders" in message and linked in message

    link.unlink()
    link.symlink_to(inside)
    status, endpoint = load_worker(gateway, model)
    assert status == 200 and answer(gateway, endpoint, request([1, 2, 3], names="ab")) == [19, -5]


def test_a_link_that_is_made_after_the_load_is_not_followed_after_a_crash(start, tmp_path):
    model = place(FIXTURES / "external.onnx", tmp_path / "workers/external.onnx")
    weights = place(FIXTURES / "external.weights", model.with_suffix(".weights"))
    daemon = start("--http=0", "--worker-folder=workers")
    assert load_worker(daemon, model) == (200, "migraphx")
    (tmp_path / "private").write_bytes(bytes(weights.stat().st_size))
    weights.unlink()
    weights.symlink_to(tmp_path / "private")
    (serving,) = daemon.serving()
    os.kill(serving, signal.SIGKILL)
    eventually(lambda: daemon.serving() not in ([], [serving]))
    daemon.wait_until_ready()
    status, text = daemon.fetch("/models/migraphx/infer", request([1, 2, 3], names="ab"))
    assert status == 404 or json.loads(text)["outputs"][-1]["data"] == [19, -5]


# Models and names


def test_a_model_that_was_loaded_with_no_name_is_not_there(gateway):
    with pillion.connect(gateway.socket) as client:
        own = client.load(DOUBLE)
        assert own.name == "double"
        for route in "", "/config", "/stats", "/ready", "/versions/1":
            assert "no model is called" in refusal(gateway, f"/models/double{route}")[1]
        assert refusal(gateway, "/models/double/infer", request([[1]]))[0] == 404
        for path, body in ("/models", None), ("/models/stats", None), ("/repository/index", {}):
            listing = gateway.fetch(path, body)[1]
            assert "twice" in listing and "double" not in listing
        assert "double" not in refusal(gateway, "/models/absent")[1]
        gateway.fetch("/repository/models/double/unload", {})
        assert "double" in gateway.models()

        gateway.load(DOUBLE)
        assert answer(gateway, "double", request([[1]])) == [2]
        assert own.infer([[2]])["y"].tolist() == [[4]]


def test_a_host_must_be_an_address_or_a_name_of_ours(gateway):
    for host in "localhost:8000", "[::1]", "models.example.org":
        assert gateway.fetch("/models", headers={"Host": host})[0] == 200
    for path, body in ("/models", None), ("/models/twice/infer", request([[1]])):
        status, message = refusal(gateway, path, body, {"Host": "example.com:8000"})
        assert status == 403 and "example.com" in message and "`hosts`" in message


def test_a_token_takes_the_place_of_that_check(start, tmp_path):
    (tmp_path / "token").write_text("word\n")
    daemon, host = start("--http=0", "--token-file=token"), {"Host": "example.com"}
    assert daemon.fetch("/models", headers=host)[0] == 401
    assert daemon.fetch("/models", headers={**host, "Authorization": "Bearer word"})[0] == 200


def test_each_manifest_that_opens_the_gateway_asks_for_a_token():
    texts = [file.read_text() for file in (ROOT / "deploy").rglob("*.yaml")]
    opening = [text for text in texts if "--http" in text or "--grpc" in text]
    assert opening and all("--token-file=" in text and "secretName" in text for text in opening)


# JSON


def echo(number, datatype):
    body = json.dumps(request(["?"], datatype=datatype, names=["input"]))
    return body.replace('"?"', number).encode()


@pytest.mark.parametrize(
    ("datatype", "last", "beyond"),
    [
        ("FP32", "3.4028235e38", "1e39"),
        ("FP32", "-Infinity", "-3.5e38"),
        ("FP32", str(10**38), str(10**39)),
        ("FP64", "1.7976931348623157e308", "1e309"),
        ("BOOL", "1", "2"),
        ("UINT8", "0", "-1"),
        ("INT8", "127", "128"),
        ("INT64", str(2**63 - 1), str(2**63)),
        ("UINT64", str(2**64 - 1), str(2**64)),
    ],
)
def test_a_number_beyond_its_type_is_refused(gateway, datatype, last, beyond):
    (same,), sent = answer(gateway, "identity", echo(last, datatype)), json.loads(last)
    assert np.float32(same) == np.float32(sent) if datatype == "FP32" else same == sent
    status, message = refusal(gateway, "/models/identity/infer", echo(beyond, datatype))
    assert status == 400 and '"input"' in message and "out of" in message and "range" in message


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_byte_order_mark_changes_nothing(gateway, encoding):
    def marked(body):
        return f"\ufeff{json.dumps(body, ensure_ascii=False)}".encode(encoding)

    text = request(["é"], datatype="BYTES", names=["input"])
    assert answer(gateway, "identity", marked(text)) == ["é"]
    assert "twice" in gateway.fetch("/repository/index", marked({"ready": True}))[1]


def test_amds_rules_join_and_divide_axes_but_do_not_reorder_them(gateway):
    _, endpoint = load_worker(
        gateway, place(FIXTURES / "conv.onnx", gateway.folder / "workers/c.onnx")
    )
    data = list(range(18))
    expected = answer(gateway, endpoint, request(data, [2, 3, 3]))
    for shape in [18], [1, 18], [2, 9], [1, 2, 3, 3], [2, 3, 3, 1]:
        assert answer(gateway, endpoint, request(data, shape)) == expected
    for shape in [3, 3, 2], [1, 3, 3, 2], [9, 2]:
        status, message = refusal(gateway, f"/models/{endpoint}/infer", request(data, shape))
        assert status == 400 and "another order" in message


# Parameters

TELLER = """
import json

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        def respond(request):
            seen = json.loads(request.parameters())
            told = [json.dumps([seen, len(requests)])] * seen.get("copies", 1)
            return pb_utils.InferenceResponse([pb_utils.Tensor("told", np.array([told], object))])

        return [respond(request) for request in requests]
"""
PORTS = """
    input { name: "x" data_type: TYPE_FP32 dims: [ 1 ] }
    output { name: "told" data_type: TYPE_STRING dims: [ -1 ] }
"""
UNTIL_FULL = "dynamic_batching { max_queue_delay_microseconds: 60000000 }"
CONFIGS = {
    "batched": f"max_batch_size: 3 {UNTIL_FULL}",
    "wide": f"max_batch_size: 80 {UNTIL_FULL}",
    "cached": "max_batch_size: 1 response_cache { enable: true }",
    "outer": """max_batch_size: 1 ensemble_scheduling { step { model_name: "cached"
        input_map { key: "x" value: "x" } output_map { key: "told" value: "told" } } }""",
}


@pytest.fixture(scope="module")
def tellers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tellers")
    for name, config in CONFIGS.items():
        (folder / "models" / name / "1").mkdir(parents=True)
        (folder / "models" / name / "config.pbtxt").write_text(PORTS + config)
        (folder / "models" / name / "1/model.py").write_text(TELLER)
    (folder / "pillion.toml").write_text('response_cache = "1 MiB"')
    # The working folder may be another user's, so nothing is imported from there.
    (folder / "numpy.py").write_text("raise SystemExit")
    daemon = Daemon(folder, "models", "--http=0")
    yield daemon.wait_until_listening().wait_until_ready()
    daemon.stop()


def told(daemon, model, parameters):
    return json.loads(answer(daemon, model, request([[1]], parameters=parameters))[0])


@pytest.mark.parametrize("last", [{"n": -(2**63), "on": True}, {"copies": 2}])
def test_each_request_of_a_batch_has_its_own_parameters(tellers, last):
    """With `copies`, the responses cannot be joined, and are handed out one by one."""
    sent = [{"colour": "réd", "heat": 0.5}, {}, last]
    with ThreadPoolExecutor(len(sent)) as pool:
        seen = list(pool.map(lambda own: told(tellers, "batched", own), sent))
    assert seen == [[own, 3] for own in sent]


def test_a_batch_whose_parameters_would_not_fit_in_a_frame_runs_request_by_request(tellers):
    sent = [{"n": number, "text": "a" * 60_000} for number in range(80)]
    with ThreadPoolExecutor(len(sent)) as pool:
        seen = list(pool.map(lambda own: told(tellers, "wide", own), sent))
    assert seen == [[own, 1] for own in sent]


@pytest.mark.parametrize("model", ["cached", "outer"])
def test_parameters_pass_ensembles_and_tell_cached_answers_apart(tellers, model):
    hits = tellers.models()["cached"]["cache_hits"]
    for number in 1, 2, 1:
        assert told(tellers, model, {model: number})[0] == {model: number}
    assert tellers.models()["cached"]["cache_hits"] == hits + 1


def test_the_servers_own_parameters_stay_with_it_and_the_rest_have_a_limit(tellers):
    own = {"priority": 1, "timeout": 10**9, "binary_data_output": False, "triton_flag": True}
    assert told(tellers, "cached", {**own, "mine": 1})[0] == {"mine": 1}
    long = request([[1]], parameters={"text": "a" * 65536})
    status, message = refusal(tellers, "/models/cached/infer", long)
    assert status == 400 and "at most 65536 bytes" in message
