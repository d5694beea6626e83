"""Runs the manual's samples, as the Markdown files have them now.

A test claims a sample with `@runs`, supplies the names and files that it assumes, and checks what
it does. One that cannot run here goes in NOT_RUN, or its line in LINES_NOT_RUN.
"""

import ast
import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
import tomllib
import wave
from pathlib import Path

import numpy as np
import pillion
import pytest
from frigate_client import Detector
from frigate_models import HEIGHT, WIDTH, expected, yolov8
from harness import MIGRAPHX_RUN, PATIENCE, PILLION, ROOT, direct, save, succeeded
from manual import follow
from PIL import Image, ImageDraw, ImageFont
from test_examples import seeded_yolo
from test_manual import SAMPLES, commands
from voices import SILERO

NOT_RUN = {
    "docs/frigate.md#frigate yaml": "needs Frigate",
    "docs/install.md#installing sh": "installs, as test_install.py does",
    "docs/python.md#on-a-gpu python": "needs PyTorch and a GPU",
    "examples/pipelines/README.md#pipeline-examples python 2": "needs PyTorch and DALI",
}
LINES_NOT_RUN = {
    "make triton-backend": "builds",
    "tritonserver ": "needs Triton; `make test-compat` runs the backend in it",
    "python examples/pipelines/dali_loader.py ": "needs DALI; `make test-dali` runs it",
    "python examples/pipelines/torch_module.py ": "needs PyTorch; `make test-torch` runs it",
}
# These are about building, measuring and deploying the product, which have tests of their own.
EXEMPT = re.compile(
    r"docs/(architecture|deployment|performance|testing)\.md#|CONTRIBUTING\.md#"
    r"|README\.md#\S* (sh|text)"
)
RUN_ELSEWHERE = re.compile(
    r"docs/rust\.md#\S* rust"  # compiled as doctests
    r"|docs/guides/"  # below, in on_gpu/device_manual.py and in tests/deploy/test_guide.py
)

SUPPORT = ROOT / "tests/manual"
INCLUDE = re.compile(r'^#include "(docs/.*)"', re.M)
LIBRARY = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug/libpillion_c.a"
MINILM = ROOT / ".cache/models/minilm.onnx"
AMDINFER_PYTHON = ROOT / ".cache/compat/amdinfer/bin/python"
IMPORTS = "from pathlib import Path\nimport numpy as np\nimport pillion\n"
CONNECTED = IMPORTS + "client = pillion.connect()\n"

TOKENS = "int64[N,L] input_ids, int64[N,L] attention_mask, int64[N,L] token_type_ids"
# Its logits are the first pixel of each channel.
CLASSIFIER = (
    """(float[N,3,224,224] pixels) => (float[N,3] logits) {
        corner = Slice(pixels, starts, ends, axes)
        logits = Flatten(corner)
    }""",
    {"starts": [0, 0], "ends": [1, 1], "axes": [2, 3]},
)
# Small models under the names that the manual uses.
MODELS = {
    "model": ("(float[N,L] x) => (float[N,L] y) { y = Add(x, x) }", {}),
    "minilm": (
        f"({TOKENS}) => (int64[N,L] states) {{ kept = Mul(input_ids, attention_mask)"
        " states = Add(kept, token_type_ids) }",
        {},
    ),
    "resnet": CLASSIFIER,
    "resnet18": CLASSIFIER,
    "ocr": ("(float[1,3,H,W] x) => (float[1,3,H,W] y) { y = Relu(x) }", {}),
    "det": ("(float[N,L] x) => (float[N,L] map) { map = Sign(x) }", {}),
    "rec": ("(float[N,L] x) => (float[N,L] scores) { scores = Relu(x) }", {}),
}
# The providers in steps.py read each row of it as a line of text.
PICTURE = np.uint8([list(b"one"), [0, 0, 0], list(b"two")])[:, :, None].repeat(3, axis=2)

claimed = {name for file in SUPPORT.glob("samples.*") for name in INCLUDE.findall(file.read_text())}


def runs(*names):
    """Gives a test each of these samples in turn, as `code`."""
    claimed.update(names)
    return pytest.mark.parametrize("code", names, indirect=True)


def then_runs(name):
    """Gives it a further one, as `sequel`."""
    claimed.add(name)
    return pytest.mark.parametrize("sequel", [name], indirect=True, ids=["sequel"])


@pytest.fixture
def sequel(request):
    return SAMPLES[request.param].code


@pytest.fixture
def code(request):
    return SAMPLES[request.param].code


def replace(text, old, new):
    assert old in text
    return text.replace(old, str(new))


def free_ports(count):
    with contextlib.ExitStack() as stack:
        servers = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
        return [stack.enter_context(server).getsockname()[1] for server in servers]


def execute(code, **names):
    exec(IMPORTS + code, names)
    return names


class Reader:
    """A user's folder and shell. What runs in the background ends with `stop`."""

    def __init__(self, folder):
        self.folder, self.background = folder, []

    def run(self, line):
        command = ["bash", "-ec", line]
        return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)

    def start(self, line):
        """Gives the file that has its standard output."""
        output = self.folder / f"output{len(self.background)}"
        with output.open("w") as file:
            self.background.append(subprocess.Popen(["bash", "-c", f"exec {line}"], stdout=file))
        return output

    def start_python(self, code):
        (self.folder / "sample.py").write_text(code)
        self.start("python sample.py")

    def wait_until(self, holds):
        deadline = time.monotonic() + PATIENCE
        while not holds():
            assert [process.args for process in self.background if process.poll() is not None] == []
            assert time.monotonic() < deadline
            time.sleep(0.05)

    def serve(self, line):
        self.start(line)
        self.wait_until(lambda: self.run("pillion status --ready").returncode == 0)

    def model(self, name):
        """Waits until it is ready."""
        self.wait_until(lambda: self.models().get(name, {}).get("state") == "ready")
        return pillion.connect().model(name)

    def models(self):
        with pillion.connect() as client:
            return {model["name"]: model for model in client.status()["models"]}

    def play(self, script):
        """Gives what each command in the foreground printed."""
        printed = []
        for line in commands(script):
            if line.startswith(tuple(LINES_NOT_RUN)):
                continue
            if line.startswith("pillion serve"):
                self.serve(line.removesuffix("&"))
            elif line.endswith("&"):
                self.start(line.removesuffix("&"))
            else:
                printed.append(succeeded(self.run(line)))
        return printed

    def stop(self):
        """Gives their exit statuses, the last one's first."""
        statuses = []
        while self.background:
            process = self.background.pop()
            process.terminate()
            try:
                statuses.append(process.wait(PATIENCE))
            finally:
                process.kill()
        return statuses


@pytest.fixture
def reader(tmp_path, monkeypatch, start):
    """It shares its socket with the daemons from `start`, and ends before them."""
    for name, (text, weights) in MODELS.items():
        save(tmp_path / f"{name}.onnx", text, **weights)
    shutil.copy(SUPPORT / "steps.py", tmp_path)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/pillion").symlink_to(Path(PILLION).absolute())
    for folder in Path(sys.executable).parent, tmp_path / "bin":
        monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
    monkeypatch.setenv("PILLION_SOCKET", str(tmp_path / "socket"))
    monkeypatch.setenv("PILLION_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.chdir(tmp_path)
    reader = Reader(tmp_path)
    yield reader
    reader.stop()


@pytest.fixture
def in_checkout(reader):
    for name in "docs", "examples", ".cache", ".venv":
        Path(name).symlink_to(ROOT / name)


def test_every_sample_is_run_or_has_its_reason():
    ours = {name for name in SAMPLES if not EXEMPT.match(name) and not RUN_ELSEWHERE.match(name)}
    assert ours - claimed == set(NOT_RUN)
    lines = [line for name in claimed for line in commands(SAMPLES[name].code)]
    met = {start for start in LINES_NOT_RUN for line in lines if line.startswith(start)}
    assert met == set(LINES_NOT_RUN)
    assert 'include_str!("../../docs/rust.md")' in (ROOT / "client-rs/src/lib.rs").read_text()


def test_every_sample_parses():
    for name, (_, language, code) in SAMPLES.items():
        if language == "python":
            ast.parse(code, name)
        elif language == "sh":
            succeeded(subprocess.run(["bash", "-nc", code, name], capture_output=True, text=True))


# The guides


def follow_guide(reader, name):
    """The sidecar guide's test downloads the model, so these take it from the cache."""
    Path("minilm.onnx").unlink()
    shutil.copy(MINILM, "downloaded")
    prelude = 'unset PILLION_QUIET; curl() { [ "$1" = -fsSLo ] && mv downloaded "$2"; }'
    return follow(f"docs/guides/{name}.md", reader.folder, prelude, timeout=2 * PATIENCE)


@pytest.fixture(scope="module")
def hello_world():
    """What each guide's program prints, according to ONNX Runtime."""
    ids = np.array([[101, 7592, 2088, 102]])
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    return f"{direct(MINILM)(inputs)['last_hidden_state'][0, 0, 0]:.3f}"


def test_the_guides_download_one_model_and_show_its_answer(hello_world):
    guides = [page.read_text() for page in ROOT.glob("docs/guides/*.md")]
    assert len({re.search(r"https://\S+\.onnx", text)[0] for text in guides}) == 1
    assert [f"```text\n{hello_world}" in text for text in guides] == [True] * 3


def test_the_guide_to_sharing(reader, hello_world):
    try:
        alone, together = follow_guide(reader, "share")
    finally:
        # `pillion run` has left its daemon waiting for further programs.
        with contextlib.suppress(pillion.Unavailable), pillion.connect() as client:
            os.kill(client.status()["pid"], signal.SIGTERM)
    assert [it.count(hello_world) for it in (alone, together)] == [1, 4]
    assert len(re.findall(r"^minilm\S* +ready", together, re.M)) == 1


def test_the_guide_to_calling(reader, hello_world):
    called, _ = follow_guide(reader, "call")
    assert called.splitlines()[-1] == f"{hello_world}, with 96 bytes copied"
    assert called.splitlines()[-1] + "\n" == SAMPLES["docs/guides/call.md#2-call-it text"].code


# Python


@runs("README.md#how-it-works python")
def test_the_first_call(reader, daemon, code, capsys):
    execute(code)
    assert capsys.readouterr().out.startswith("0.5 Stats(batch_size=1")


@runs("docs/python.md#python python")
def test_a_call(reader, daemon, code, capsys):
    execute(code)
    assert capsys.readouterr().out == "[[2. 4.]] 1\n"


@runs("docs/onnxruntime.md#python python")
def test_a_session(reader, daemon, code):
    # In a process of its own, since sessions keep one connection for the whole process.
    Path("app.py").write_text(f"{IMPORTS}x = np.float32([[1, 2]])\n{code}print(*outputs)")
    assert reader.play("python app.py") == ["[[2. 4.]]\n"]


@runs("docs/sequences.md#sequences python")
def test_a_sequence(reader, client, code):
    Path("silero_vad.onnx").symlink_to(SILERO)
    chunks = np.random.default_rng(0).uniform(-0.3, 0.3, (4, 1, 576)).astype("float32")
    alone, answer = direct(SILERO), {"stateN": np.zeros((2, 1, 128), "float32")}
    for chunk in chunks:
        answer = alone({"input": chunk, "sr": np.array(16000), "state": answer["stateN"]})
    speech = execute(code, client=client, chunks=chunks)["speech"]
    np.testing.assert_allclose(speech, answer["output"], 1e-3)


@runs("docs/pipelines.md#providers python")
def test_a_provider(reader, daemon, code):
    reader.start_python(IMPORTS + code)
    assert reader.model("scale").infer([[1, 2, 3]])["y"].tolist() == [[2, 4, 6]]
    assert reader.stop() == [0]


@runs("docs/pipelines.md#streams python")
@then_runs("docs/pipelines.md#streams python 2")
def test_a_stream(reader, client, code, sequel, capsys):
    reader.start_python(CONNECTED + code)
    reader.model("count")
    execute(sequel, client=client)
    assert capsys.readouterr().out == "[0]\n[1]\n[2]\n"


@runs("docs/python.md#pipelines python")
def test_a_pipeline_from_placeholders(reader, start, code, capsys):
    start("det.onnx", "rec.onnx")
    reader.start("python steps.py")
    reader.model("decode")
    ocr = execute(code, client=pillion.connect(), image=PICTURE)["ocr"]
    assert list(ocr.infer(PICTURE)["text"]) == [b"one", b"two"]
    microseconds, definition = capsys.readouterr().out.split("\n", 1)
    assert re.fullmatch(r"[\d.]+", microseconds)
    assert "ocr" in tomllib.loads(definition)["pipelines"]


@pytest.mark.skipif(
    not AMDINFER_PYTHON.exists() and "CI" not in os.environ,
    reason="`make test-compat` installs amdinfer",
)
@runs("docs/repositories.md#amd-inference-server python")
def test_a_worker(reader, code):
    (port,) = free_ports(1)
    reader.serve(f"pillion serve --http {port} --worker-folder .")
    code = replace(code, "/models/resnet50.onnx", reader.folder / "resnet.onnx")
    Path("app.py").write_text(f"import amdinfer\n{replace(code, '8998', port)}print(endpoint)")
    assert reader.play(f"'{AMDINFER_PYTHON}' app.py") == ["migraphx\n"]
    assert list(reader.models()) == ["migraphx"]


# Configuration


@runs("docs/batching.md#padding toml")
def test_padding(reader, start, code):
    Path("pillion.toml").write_text(f"[models.minilm]\n{code}")
    start("minilm.onnx")
    reader.model("minilm")
    assert reader.models()["minilm"]["pad"] == tomllib.loads(code)["pad"]


@runs("docs/batching.md#padding toml 2")
def test_padding_several_axes(reader, start, code):
    Path("pillion.toml").write_text(f"[models.ocr]\n{code}")
    start("ocr.onnx")
    reader.model("ocr")
    reader.wait_until(lambda: reader.models()["ocr"]["pad_axes"] == tomllib.loads(code)["pad"])


@runs("docs/configuration.md#configuration toml")
def test_a_configuration(reader, code):
    Path("pillion.toml").write_text(code)
    reader.serve("pillion serve")
    served, written = reader.models()["minilm"], tomllib.loads(code)["models"]["minilm"]
    assert served["max_batch"] == written["max_batch"]


@runs("docs/configuration.md#camera-frames toml")
def test_camera_frames(reader, code):
    Path("pillion.toml").write_text(code)
    reader.serve("pillion serve")
    blue = np.full((1, 224, 224, 3), [255, 0, 0], "uint8")
    imagenet = (np.array([[0, 0, 1]]) - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    np.testing.assert_allclose(reader.model("resnet").infer(blue)["logits"], imagenet, 1e-5)


@runs("docs/pipelines.md#providers toml")
def test_providers_that_the_daemon_starts(reader, code):
    Path("pillion.toml").write_text(code)
    reader.serve("pillion serve")
    assert reader.model("pool").infer(reader.model("tokenize").infer(["!!"])["ids"])["sum"] == 66


@runs("docs/pipelines.md#pipelines toml")
def test_a_pipeline_from_the_configuration(reader, start, code):
    Path("pillion.toml").write_text(code)
    start("det.onnx", "rec.onnx")
    reader.start("python steps.py")
    assert list(reader.model("ocr").infer(PICTURE)["text"]) == [b"one", b"two"]


@runs(
    "docs/security.md#security toml",
    "docs/sharing.md#shares toml",
    "docs/sharing.md#quotas toml",
)
def test_a_configuration_for_other_users(reader, code):
    """Only checked, since these listen under /run, or name other users."""
    for number, name in enumerate(["robot", "guest", "video", "vision"], 2000):
        code = re.sub(rf'"{name}"|\b{name}\b', str(number), code)
    Path("pillion.toml").write_text(code)
    assert "the configuration is valid" in succeeded(reader.run("pillion check pillion.toml"))


# The command line


@runs("docs/monitoring.md#commands-and-monitoring sh")
def test_infer(reader, start, code):
    inputs = {"input_ids": [[5, 6]], "attention_mask": [[1, 0]], "token_type_ids": [[0, 0]]}
    np.savez("inputs.npz", **inputs)
    for name, values in inputs.items():
        np.save(name.replace("input_ids", "ids"), values)
    start("minilm.onnx")
    assert ['"states" int64 [1, 2]' in printed for printed in reader.play(code)] == [True, True]
    assert np.load("outputs.npz")["states"].tolist() == [[5, 0]]


@runs("docs/tuning.md#tuning-a-model sh")
def test_tuning(reader, start, code):
    start("minilm.onnx")
    reader.play(replace(code, "5s", "100ms"))
    tuned = reader.models()["minilm"]
    assert tuned["max_batch"] == 8 and tuned["requests"] > 0


@runs("docs/compiling.md#compiling-for-amd-gpus sh")
def test_compile(reader, code):
    """For the reference target, which needs no GPU, and for fewer buckets of rows."""
    command = f"'{MIGRAPHX_RUN}' '{PILLION}' compile --engine migraphx-ref --max-batch 1"
    reader.play(replace(code, "pillion compile", command))
    assert len(list(Path("cache").glob("v1/*.mxr"))) == 3


@runs("docs/install.md#checking-the-machine sh")
def test_doctor(reader, code):
    for line in commands(code):
        result = reader.run(line)
        assert re.search("^ok +ONNX Runtime", result.stdout, re.M), result.stdout + result.stderr
        assert result.returncode == bool(re.search("^problem", result.stdout, re.M))


@runs("docs/onnxruntime.md#unchanged-onnx-runtime-programs sh")
def test_run(reader, daemon, code):
    session = "onnxruntime.InferenceSession('model.onnx')"
    Path("app.py").write_text(f"import onnxruntime\nprint(*{session}.run(None, {{'x': [[1.]]}}))")
    assert reader.play(code) == ["[[2.]]\n"]
    assert [model["requests"] for model in reader.models().values()] == [1]


def with_free_ports(code):
    fixed = re.findall(r"--(?:http|grpc) (\d+)\b", code)
    free = dict(zip(fixed, map(str, free_ports(len(fixed))), strict=True))
    return re.sub(r"\b\d+\b", lambda number: free.get(number[0], number[0]), code)


@runs("docs/gateway.md#http-and-grpc sh")
def test_the_gateway(reader, code):
    Path("models").symlink_to(ROOT / "tests/fixtures/triton/tutorial")
    answer = json.loads(reader.play(with_free_ports(code))[-1])
    assert answer["outputs"][0]["data"] == [1, 2, 3, 4]


@runs("docs/frigate.md#frigate sh")
@then_runs("docs/frigate.md#settings toml")
def test_frigates_detector(reader, code, sequel):
    """With the table, the flag listens there and not in /tmp."""
    (port,) = free_ports(1)
    Path("pillion.toml").write_text(replace(sequel, "5555", port))
    reader.play(code)
    with contextlib.closing(Detector(f"tcp://127.0.0.1:{port}", yolov8())) as detector:
        detector.shake_hands()
        white = np.full((1, HEIGHT, WIDTH, 3), 255, np.uint8)
        np.testing.assert_allclose(detector.detect(white), expected(1), atol=1e-2)


@runs("docs/repositories.md#coming-from-triton-or-amd-inference-server sh")
def test_a_repository(reader, code):
    Path("models").symlink_to(ROOT / "tests/fixtures/triton/tutorial")
    (checked,) = reader.play(with_free_ports(code))
    assert "nonbatching" in checked and "nonbatching" in reader.models()


@runs("docs/repositories.md#keeping-triton sh")
def test_a_repository_for_the_backend(reader, code):
    reader.play(code)
    assert '"input_ids"' in succeeded(reader.run("pillion check models"))


# The examples


@runs("examples/python/README.md#python-examples sh")
def test_the_python_examples(reader, in_checkout, daemon, code):
    seeded_yolo(Path("yolov8n.onnx"))
    Image.new("RGB", (200, 150), "grey").save("street.jpg")
    Path("silero_vad.onnx").symlink_to(SILERO)
    for name in "meeting.wav", "call.wav":
        with wave.open(name, "wb") as file:
            file.setparams((1, 2, 16000, 0, "NONE", ""))
            file.writeframes(bytes(4000))
    found, speech, _ = reader.play(code)
    assert speech == "meeting.wav: no speech\ncall.wav: no speech\n"
    best = found.splitlines()[0].split(maxsplit=1)[1]
    assert best in Path("docs/limits.md").read_text()
    assert Image.open("boxes.png").size == (200, 150)


@runs("examples/pipelines/README.md#pipeline-examples sh")
@then_runs("examples/pipelines/README.md#pipeline-examples python")
def test_the_pipeline_examples(reader, in_checkout, code, sequel):
    receipt = Image.new("RGB", (240, 240), "white")
    ImageDraw.Draw(receipt).text((40, 90), "Coffee", "navy", ImageFont.load_default(36))
    receipt.save("receipt.png")
    reader.play(code)
    reader.model("embed")
    reader.model("ocr")
    names = execute(sequel)
    assert names["vectors"].shape == (1, 384) and list(names["lines"]) == [b"Coffee"]


# C and C++


def build(compiler, file):
    """Each `#include` of a sample's name becomes that sample."""
    source = INCLUDE.sub(lambda found: SAMPLES[found[1]].code, (SUPPORT / file).read_text())
    Path(file).write_text(source)
    flags = ["-Wall", "-Wextra", "-Werror", "-pedantic", "-I", ROOT / "client-c/include"]
    linking = [LIBRARY, "-Wl,--strip-debug", "-lpthread", "-ldl", "-lm", "-o", "bin/samples"]
    command = [*compiler.split(), *flags, file, *linking]
    succeeded(subprocess.run(command, capture_output=True, text=True))


def test_c(reader, start):
    build("cc -std=c99", "samples.c")
    start("resnet18.onnx", "model.onnx")
    printed = reader.play("samples")[0].splitlines()
    assert printed == ["call 7 of 3", "event loop 7 of 3", "shown 2", "shown 4", "shown 6"]


def test_cpp(reader, start):
    build("c++ -std=c++17", "samples.cpp")
    start("resnet18.onnx")
    reader.start("samples negate")
    assert reader.model("negate").infer([1, -2])["y"].tolist() == [-1, 2]
    assert reader.play("samples call") == ["0.5\n" * 3]


@runs("docs/c.md#c-and-c cmake")
def test_cmake_finds_the_package_and_its_target(reader, code):
    """It is not built, since only `make install` makes the shared library."""
    package = (ROOT / "client-c/packaging/pillion-config.cmake").read_text()
    Path("lib/cmake/pillion").mkdir(parents=True)
    Path("lib/cmake/pillion/pillion-config.cmake").write_text(
        replace(package, "@LIB_TO_INCLUDE@", ".")
    )
    Path("app.cpp").touch()
    project = "cmake_minimum_required(VERSION 3.16)\nproject(app CXX)\n"
    Path("CMakeLists.txt").write_text(f"{project}add_executable(app app.cpp)\n{code}")
    succeeded(reader.run('cmake -B build -DCMAKE_PREFIX_PATH="$PWD"'))
