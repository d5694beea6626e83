"""libtriton_pillion.so in the real Triton, in front of a real daemon."""

import contextlib
import json
import os
import queue
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
import servers
import tritonclient.grpc as grpc
import tritonclient.http as http
from servers import BUILT, FIXTURES, MIGRAPHX_RUN, PILLION, ROOT
from stand_ins import stand_in_machine
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

HERE = Path(__file__).parent
MODELS_SCRIPT = [str(ROOT / ".venv/bin/python"), str(HERE / "backend_models.py")]
PATIENCE = 120
EXPLICIT = "--model-control-mode=explicit"


def parameters(**values):
    entry = 'parameters {{ key: "{}" value {{ string_value: "{}" }} }}\n'
    return "".join(entry.format(*pair) for pair in values.items())


def tensor(role, name, dtype, dims, more=""):
    return f'{role} {{ name: "{name}" data_type: TYPE_{dtype} dims: {dims} {more} }}\n'


TUTORIAL = tensor("input", "IN0", "INT32", [4]) + tensor("output", "OUT0", "INT32", [4])
# Triton and then the daemon each hold one request until a second has come.
IN_PAIRS = (
    "max_batch_size: 2 dynamic_batching { max_queue_delay_microseconds: 60000000 }\n"
    + parameters(max_wait="60s")
)


class Site:
    """A folder with a model repository, the backend and a daemon's socket."""

    def __init__(self, folder):
        self.folder, self.socket = folder, folder / "socket"
        (folder / "models").mkdir()
        (folder / "backends/pillion").mkdir(parents=True)
        library = (BUILT / "libtriton_pillion.so").resolve(strict=True)
        (folder / "backends/pillion/libtriton_pillion.so").symlink_to(library)

    def add(self, name, config="", file=None, file_name="model.onnx"):
        version = self.folder / "models" / name / "1"
        version.mkdir(parents=True)
        (version.parent / "config.pbtxt").write_text(f'backend: "pillion"\n{config}')
        if file:
            (version / file_name).symlink_to(file)

    @contextlib.contextmanager
    def daemon(self, *arguments, prefix=(), environment=None):
        variables = {"VIRTUAL_ENV": str(ROOT / ".venv"), **os.environ, **(environment or {})}
        variables["PILLION_CACHE_DIR"] = str(self.folder / "cache")
        command = [*prefix, PILLION, "serve", "--socket", self.socket, "--slice", "2s", *arguments]
        with servers.running(command, None, variables) as process:
            yield process
            process.terminate()
            process.wait(PATIENCE)

    def triton(self, *flags, environment=None):
        variables = {"PILLION_SOCKET": str(self.socket), **(environment or {})}
        models, backends = self.folder / "models", self.folder / "backends"
        return servers.triton(models, *flags, backends=backends, environment=variables)

    def models(self):
        command = [PILLION, "status", "--json", "--socket", self.socket]
        status = subprocess.run(command, capture_output=True, timeout=PATIENCE).stdout
        return {model["name"]: model for model in json.loads(status or '{"models":[]}')["models"]}


@contextlib.contextmanager
def new_site():
    # A socket's path must be short.
    with tempfile.TemporaryDirectory(prefix="backend-") as folder:
        yield Site(Path(folder))


@pytest.fixture
def site():
    with new_site() as site:
        yield site


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    subprocess.run([*MODELS_SCRIPT, "make", folder], check=True)
    return folder


@pytest.fixture(scope="module")
def shared():
    """One daemon and one Triton, which loads models as they are added."""
    with new_site() as site:
        settings = site.folder / "pillion.toml"
        settings.write_text(
            '[models.anything]\npath = "builtin:identity"\n'
            f'[models.double]\npath = "{FIXTURES / "double.onnx"}"\n'
            f"[providers.count]\ncommand = {json.dumps([*MODELS_SCRIPT, 'provide'])}\n"
        )
        with site.daemon("--config", settings), site.triton(EXPLICIT) as site.server:
            site.server.wait_until(lambda: "count" in site.models())
            with connect(site.server) as site.client:
                yield site


def connect(server):
    return http.InferenceServerClient(server.http, concurrency=2, network_timeout=PATIENCE)


def load(site, name, *arguments):
    site.add(name, *arguments)
    site.client.load_model(name)
    return site.client.get_model_config(name)


def inputs(feeds, protocol=http):
    def one(name, array):
        dtype = np_to_triton_dtype(array.dtype)
        return protocol.InferInput(name, array.shape, dtype).set_data_from_numpy(array)

    return [one(name, array) for name, array in feeds.items()]


def infer(client, model, **feeds):
    return client.infer(model, inputs(feeds))


def assert_equal(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def shapes(entries):
    return {entry["name"]: (entry["data_type"], entry["dims"]) for entry in entries}


def counts(site, model):
    (stats,) = site.client.get_inference_statistics(model)["model_stats"]
    outcomes = (stats["inference_stats"][outcome]["count"] for outcome in ("success", "fail"))
    return (*outcomes, stats["inference_count"], stats["execution_count"])


def test_tutorial_nonbatching(shared, made):
    load(shared, "nonbatching", TUTORIAL, made / "nonbatching.onnx")
    values = np.int32([1, 2, 3, 4])
    assert_equal(infer(shared.client, "nonbatching", IN0=values).as_numpy("OUT0"), values)


def test_tutorial_batching(shared, made):
    load(shared, "batching", TUTORIAL + IN_PAIRS, made / "batching.onnx")
    rows = [np.int32([[10, 11, 12, 13]]), np.int32([[20, 21, 22, 23]])]
    calls = [shared.client.async_infer("batching", inputs({"IN0": row})) for row in rows]
    for row, call in zip(rows, calls, strict=True):
        result = call.get_result()
        assert_equal(result.as_numpy("OUT0"), row)
        assert result.get_response()["parameters"]["pillion_batch_size"] == 2
    shared.server.wait_until(lambda: counts(shared, "batching")[3] > 0)
    assert counts(shared, "batching") == (2, 0, 2, 1)


def test_an_error_reaches_only_its_request(shared):
    load(shared, "lookup", IN_PAIRS, FIXTURES / "shifted_lookup.onnx")
    bad, good = (
        shared.client.async_infer("lookup", inputs({"ids": np.int64([[id]])})) for id in (9999, 1)
    )
    with pytest.raises(InferenceServerException, match="pillion: .*out of"):
        bad.get_result()
    assert good.get_result().as_numpy("rows").shape == (1, 1, 4)
    shared.server.wait_until(lambda: counts(shared, "lookup")[3] > 0)
    assert counts(shared, "lookup")[:2] == (1, 1)


def test_the_configuration_is_filled_in(shared):
    file_name = 'default_model_filename: "pair.onnx"\n' + parameters(max_batch=6)
    config = load(shared, "pair", file_name, FIXTURES / "pair.onnx", "pair.onnx")
    assert config["max_batch_size"] == 6 and "dynamic_batching" in config
    assert shapes(config["input"]) == {"a": ("TYPE_FP32", [3]), "b": ("TYPE_FP32", [3])}
    assert shapes(config["output"]) == {"sum": ("TYPE_FP32", [3]), "mixed": ("TYPE_FP32", [2])}
    a = np.float32([[1, 2, 3], [4, 5, 6]])
    only = [http.InferRequestedOutput("sum")]
    result = shared.client.infer("pair", inputs({"a": a, "b": a}), outputs=only)
    assert_equal(result.as_numpy("sum"), a + a)
    assert result.as_numpy("mixed") is None


def test_tensors_with_no_axis_of_their_own(shared, made):
    load(shared, "sum", "", FIXTURES / "sum.onnx")
    result = infer(shared.client, "sum", x=np.float32([[1, 2], [3, 4]]))
    assert_equal(result.as_numpy("y"), np.float32([[3], [7]]))
    load(shared, "scalar", "", made / "scalar.onnx")
    assert_equal(infer(shared.client, "scalar", x=np.float32([2])).as_numpy("y"), np.float32([-2]))


def test_reshape(shared, made):
    square = tensor("input", "IN0", "INT32", [2, 2], "reshape { shape: [4] }")
    square += tensor("output", "OUT0", "INT32", [4, 1], "reshape { shape: [4] }")
    load(shared, "square", f"max_batch_size: 4 {square}", made / "batching.onnx")
    values = np.arange(8, dtype=np.int32)
    result = infer(shared.client, "square", IN0=values.reshape(2, 2, 2))
    assert_equal(result.as_numpy("OUT0"), values.reshape(2, 4, 1))


def test_byte_strings(shared):
    load(shared, "strings", "", FIXTURES / "strings.onnx")
    text = [b"one", b"", "zwölf".encode() * 500]
    result = infer(shared.client, "strings", text=np.array(text, object))
    assert list(result.as_numpy("twice").flat) == text * 2


@pytest.mark.parametrize("length", [0, 3, 1 << 20], ids=["empty", "small", "in-many-buffers"])
def test_a_model_of_the_daemon(shared, length):
    name = f"alias{length}"
    load(shared, name, parameters(model="double"))
    x = np.arange(length, dtype=np.float32)[None]
    y = infer(shared.client, name, x=x).as_numpy("y")
    assert y.shape == x.shape and (y == x + x).all()


def test_an_output_that_breaks_the_configuration(shared):
    config = tensor("input", "input", "INT32", [-1]) + tensor("output", "output", "INT32", [2])
    load(shared, "anything", config)
    two = np.int32([1, 2])
    assert_equal(infer(shared.client, "anything", input=two).as_numpy("output"), two)
    with pytest.raises(InferenceServerException, match=r"is int32 \[3\], but the configuration"):
        infer(shared.client, "anything", input=np.int32([1, 2, 3]))


DOUBLE = parameters(model="double")
REFUSED = {
    "type": (DOUBLE + tensor("input", "x", "INT8", [-1, -1]), 'gives it "TYPE_INT8"'),
    "rank": (DOUBLE + tensor("input", "x", "FP32", [4]), "[4], with a `max_batch_size` of 0"),
    "name": (DOUBLE + tensor("output", "z", "FP32", [4]), 'no output "z"; it has ["y"]'),
    "rows": (f"max_batch_size: 2 {TUTORIAL}", "`max_batch_size` of 2", "nonbatching"),
    "untyped": (parameters(model="anything"), "must give its `data_type`"),
    "absent": ("", 'has none of ["model.onnx", "model.mxr"]'),
    "file": ('default_model_filename: "other.onnx"', "cannot open"),
    "setting": (parameters(max_wiat="1ms"), "max_wiat", "batching"),
    "unused": (DOUBLE + parameters(max_wait="1ms"), "loads no file"),
    "sequence": (DOUBLE + "sequence_batching {}", "`sequence_batching` is not supported"),
    "wait": (DOUBLE + parameters(wait_seconds=-1), "`wait_seconds` is from 0"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_load_that_fails_says_why(shared, made, name):
    config, reason, *files = REFUSED[name]
    with pytest.raises(InferenceServerException) as refusal:
        load(shared, name, config, *(made / f"{file}.onnx" for file in files))
    assert reason in refusal.value.message()


def test_streams_with_their_errors_cancellations_and_timeouts(shared):
    assert load(shared, "count")["model_transaction_policy"]["decoupled"]

    @contextlib.contextmanager
    def counting(to, **options):
        events = queue.Queue()

        def read():
            while True:
                result, error = events.get(timeout=PATIENCE)
                if error:
                    yield error.message()
                if error or result.get_response().parameters["triton_final_response"].bool_param:
                    return
                yield result.as_numpy("number").item()

        with grpc.InferenceServerClient(shared.server.grpc) as client:
            client.start_stream(lambda result, error: events.put((result, error)))
            feeds = inputs({"to": np.int64([to])}, grpc)
            client.async_stream_infer("count", feeds, enable_empty_final_response=True, **options)
            yield read()
            client.stop_stream(cancel_requests=True)

    # Unless leaving it cancels this endless stream, the model's one instance serves no other.
    with counting(-1) as numbers:
        assert next(numbers) == 0
    for to in (0, 9):
        with counting(to) as numbers:
            assert list(numbers) == list(range(to))
    with counting(-2) as numbers:
        *parts, error = numbers
        assert parts == [0, 1] and "cannot count backwards" in error
    with counting(-1, timeout=50_000) as numbers:
        assert re.search("pillion: .*timeout", list(numbers)[-1])


def test_finding_the_daemon_and_its_restart(site):
    """With auto-complete off, and no daemon at PILLION_SOCKET."""
    config = tensor("input", "x", "FP32", [-1]) + tensor("output", "y", "FP32", [-1])
    config = f"max_batch_size: 2 {config}"
    site.add("loaded", config, FIXTURES / "double.onnx")
    site.add("double", config)
    site.add("lost", config + parameters(socket=site.folder / "elsewhere", wait_seconds=0.1))
    site.add("impatient", config + parameters(model="double", wait_seconds=0))
    flags = [EXPLICIT, "--disable-auto-complete-config"]
    flags.append(f"--backend-config=pillion,socket={site.socket}")
    nowhere = {"PILLION_SOCKET": str(site.folder / "nowhere")}
    x, names = np.float32([[1, 2]]), ("loaded", "double", "impatient")
    with site.triton(*flags, environment=nowhere) as server, connect(server) as client:
        with pytest.raises(InferenceServerException, match="elsewhere"):
            client.load_model("lost")
        for is_first in (True, False):
            with site.daemon(FIXTURES / "double.onnx"):
                for name in names:
                    if is_first:
                        client.load_model(name)
                    assert_equal(infer(client, name, x=x).as_numpy("y"), x + x)
            with pytest.raises(InferenceServerException, match="pillion: .*socket"):
                infer(client, "impatient", x=x)


def test_migraphx(site, made):
    site.add("minilm", "", FIXTURES / "minilm.onnx")
    saved = site.folder / "pair.mxr"
    script = [MODELS_SCRIPT[0], ROOT / "tests/python/save_mxr.py"]
    subprocess.run([MIGRAPHX_RUN, *script, FIXTURES / "pair.onnx", saved, "2", "ref"], check=True)
    site.add("saved", "", saved, "model.mxr")
    feeds = dict(np.load(made / "minilm.npz"))
    expected = feeds.pop("last_hidden_state")
    with (
        site.daemon("--engine", "migraphx-ref", prefix=[MIGRAPHX_RUN]),
        # So that every answer is MIGraphX's own.
        site.triton("--backend-config=pillion,fallback=false") as server,
        connect(server) as client,
    ):
        results = []

        def is_answered():
            try:
                results.append(infer(client, "minilm", **feeds))
            except InferenceServerException as refusal:
                assert "not compiled yet" in refusal.message()
            return bool(results)

        server.wait_until(is_answered)
        states = results[0].as_numpy("last_hidden_state")
        np.testing.assert_allclose(states, expected, 1e-4, 1e-4, strict=True)
        a = np.float32([[1, 2, 3], [4, 5, 6]])
        assert_equal(infer(client, "saved", a=a, b=a).as_numpy("output_0"), a + a)
        assert {model["engine"] for model in site.models().values()} == {"migraphx-ref"}


@pytest.mark.parametrize("has_gpu", [True, False], ids=["daemon-with-gpus", "daemon-without"])
def test_buffers_on_a_gpu(site, has_gpu):
    machine, shim = site.folder / "machine", site.folder / "shim.so"
    variables = stand_in_machine(machine)
    compiler = ["cc", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-o", shim]
    subprocess.run(
        [*compiler, HERE / "backend_gpu.c", machine / "lib/libamdhip64.so.7"], check=True
    )
    for name in ("pair", "double", "strings"):
        site.add(name, "", FIXTURES / f"{name}.onnx")
    a = np.arange(15, dtype=np.float32).reshape(5, 3)

    def events():
        return [json.loads(line) for line in (machine / "events").read_text().splitlines()]

    def copies_by_the_backend(call):
        """Those of Triton's process, less the shim's, which have the host at one end."""
        before = len(events())
        call()
        mine = [event for event in events()[before:] if event["pid"] == server.process.pid]
        return [event for event in mine if event["point"] == "copy" and None not in event["places"]]

    def add():
        only = [http.InferRequestedOutput("sum")]
        result = client.infer("pair", inputs({"a": a, "b": a + 1}), outputs=only)
        assert_equal(result.as_numpy("sum"), a + a + 1)

    with contextlib.ExitStack() as stack:
        daemon = stack.enter_context(contextlib.ExitStack())
        daemon.enter_context(site.daemon(environment=variables if has_gpu else {}))
        preloaded = {**variables, "LD_PRELOAD": str(shim)}
        server = stack.enter_context(site.triton(environment=preloaded))
        client = stack.enter_context(connect(server))

        # Each byte of the two inputs and the output is copied once, within the GPU.
        copied = sum(event["bytes"] for event in copies_by_the_backend(add))
        assert copied == (3 * a.nbytes if has_gpu else 0)
        assert ("by way of the host" in server.log.read_text()) != has_gpu
        # An output on another GPU, one whose shape is not known beforehand, and byte strings.
        mixed = infer(client, "pair", a=a, b=a).as_numpy("mixed")
        assert_equal(mixed, (a * a) @ np.float32([[1, 0], [0, 1], [2, -1]]))
        assert_equal(infer(client, "double", x=a).as_numpy("y"), a + a)
        text = np.array([b"one", b"two"], object)
        assert list(infer(client, "strings", text=text).as_numpy("twice").flat) == [*text, *text]

        daemon.close()
        daemon.enter_context(site.daemon(environment=variables if has_gpu else {}))
        add()
    assert not [event for event in events() if event["point"] == "violation"]
