"""Unchanged programs on ONNX Runtime's C API, under `pillion run` and without it."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from harness import FIXTURES, PATIENCE, PILLION, ROOT, Daemon, eventually, save, succeeded
from test_run import place as place

INPUTS = ROOT / ".cache/c-api"
SOURCES = ROOT / "tests/c-api"
ORT_PROGRAM = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug/ort-program"
(REAL,) = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*")
DOUBLE, PAIR = FIXTURES / "double.onnx", FIXTURES / "pair.onnx"
VAD = ROOT / ".cache/vad/silero_vad/data/silero_vad.onnx"
NOT_SHARED = "is not shared"


def header(release):
    return next((INPUTS / release).glob("include/**/onnxruntime_c_api.h"))


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The program for a `new` and an `old` ONNX Runtime, and `newer.so`."""
    folder = tmp_path_factory.mktemp("built")
    (folder / "libonnxruntime.so.1").symlink_to(REAL)
    old = INPUTS / "old/lib"

    def start(compiler, source, release, output, *flags):
        warnings = "-Wall", "-Wextra", "-Werror", "-isystem", header(release).parent
        command = [compiler, *warnings, SOURCES / source, "-o", folder / output, *flags]
        return subprocess.Popen(command)

    cpp = "-std=c++17", "-pthread"
    with_old = old / "libonnxruntime.so", f"-Wl,-rpath,{old},--allow-shlib-undefined"
    builds = [
        start("c++", "program.cpp", "new", "new", *cpp, REAL, f"-Wl,-rpath,{folder}"),
        start("c++", "program.cpp", "old", "old", *cpp, *with_old),
        start("cc", "newer.c", "new", "newer.so", "-shared", "-fPIC"),
    ]
    assert [build.wait(PATIENCE) for build in builds] == [0] * 3
    return folder


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    """One for all of these tests, which count only the requests that they add."""
    daemon = Daemon(keeping_models(tmp_path_factory.mktemp("daemon")))
    yield daemon.wait_until_listening()
    daemon.stop()


@pytest.fixture
def compare(daemon, tmp_path):
    """Runs a command both ways, which must print the same. Gives what pillion said, and how many
    requests the daemon got."""

    def both(*command, **variables):
        environment = {**daemon.environment, "PILLION_QUIET": "", **variables}
        options = {"capture_output": True, "text": True, "timeout": PATIENCE, "input": ""}
        options |= {"env": environment, "cwd": tmp_path}
        alone = succeeded(subprocess.run(command, **options))
        before = requests(daemon)
        shared = subprocess.run([PILLION, "run", "--", *command], **options)
        near = [it if isinstance(it, str) else pytest.approx(it, 1e-3, 1e-4) for it in words(alone)]
        assert near and words(succeeded(shared)) == near, shared.stderr
        return shared.stderr, requests(daemon) - before

    return both


def keeping_models(folder):
    """A daemon that starts there keeps its models, and so their counts."""
    (folder / "pillion.toml").write_text('session_linger = "1h"')
    return folder


def requests(daemon):
    return sum(model["requests"] for model in daemon.models().values())


def words(text):
    return [float(it) if re.fullmatch(r"-?\d+\.?\d*(e.\d+)?", it) else it for it in text.split()]


@pytest.fixture
def scaling(tmp_path):
    """It has an initializer that a run can override, and a weight."""
    text = """(float[N,L] x, float factor) => (float[N,L] y) {
        mean = ReduceMean<keepdims=0>(weight)
        scaled = Mul(x, factor)
        y = Add(scaled, mean)
    }"""
    return save(tmp_path / "m.onnx", text, factor=np.float32(2), weight=np.ones(2000, "float32"))


@pytest.mark.parametrize("release", ["new", "old"])
def test_a_cpp_program_gets_the_same_answers_from_the_daemon(built, compare, release):
    steps = f"tune cpu clone open describe allocator {'run:2 ' * 8} run:1000 run:0 bind:2 bind:1000"
    said, count = compare(built / release, PAIR, *steps.split())
    assert (said, count) == (f"pillion: shared: {PAIR}\n", 18)


@pytest.mark.parametrize(
    ("model", "step"),
    [("types", "run:3"), ("strings", "run:3"), ("external", "run:2"), ("minilm", "run:4")],
)
def test_types_strings_and_weights(built, compare, model, step):
    said, count = compare(built / "new", FIXTURES / f"{model}.onnx", "open", "describe", step)
    assert NOT_SHARED not in said and count == 1, said


@pytest.mark.parametrize("model", [VAD, FIXTURES / "ocr_cls.onnx", FIXTURES / "ocr_rec.onnx"])
def test_a_trained_model_is_described_as_in_process(built, compare, model):
    said, _ = compare(built / "new", model, "open-bytes", "describe", "past-inputs", "overridable")
    assert said.endswith(f"pillion: shared: a model of {model.stat().st_size} bytes\n")


def test_an_output_has_the_shape_that_onnxruntime_infers(built, compare, tmp_path):
    text = "(float[N,50] x) => (float[A,B] y) { y = MatMul(x, w) }"
    model = save(tmp_path / "m.onnx", text, w=np.ones((50, 60), "float32"))
    assert compare(built / "new", model, "open", "describe", "run:2")[1] == 1


@pytest.mark.parametrize(
    ("nodes", "shared_runs"),
    [
        ("y = Gather(x, n)", 0),
        ("y = Cast<to=1>(n)", 0),
        (
            """same = Equal(n, n)  y = If(same) <
                then_branch = a () => (float[2] b) { b = Neg(x) },
                else_branch = c () => (float[2] d) { d = Abs(x) }>""",
            1,
        ),
    ],
)
def test_a_scalar_that_is_given_an_axis(built, compare, tmp_path, nodes, shared_runs):
    model = save(tmp_path / "m.onnx", f"(float[2] x, int64 n) => (float[] y) {{ {nodes} }}")
    said, count = compare(built / "new", model, "open", "scalars-with-axis", "run:1")
    assert count == shared_runs and ('[1] for the scalar "n"' in said) == (count == 0), said


def test_an_output_whose_shape_depends_on_values(built, compare):
    said, count = compare(built / "new", FIXTURES / "nonzero.onnx", "open", *["run:2"] * 30)
    assert NOT_SHARED not in said and count >= 30


def test_outputs_are_fed_back_filled_and_outlive_their_session(built, compare):
    steps = "open keep:100 feed-back feed-back show-kept into-kept:100 run:100 close show-kept"
    assert compare(built / "new", DOUBLE, *steps.split())[1] == 5


def test_threads_callbacks_and_a_child_of_fork(built, compare):
    assert compare(built / "new", DOUBLE, "threads:2", "open", "in-threads:2", "async:3")[1] == 101
    assert compare(built / "new", DOUBLE, "threads:1", "open", "run:2", "fork:2", "run:2")[1] == 3


def test_errors_have_onnxruntimes_codes(built, compare, tmp_path):
    steps = "open misname:2 keep:2 into-kept:3 terminate run:2 resume run:2"
    said, _ = compare(built / "new", DOUBLE, *steps.split())
    assert "nonsense" in said and "expected a place for float32 [3, 3]" in said
    (tmp_path / "damaged.onnx").write_bytes(PAIR.read_bytes()[:100])
    (tmp_path / "empty.onnx").write_bytes(b"")
    for path in "absent.onnx", "damaged.onnx", "empty.onnx", ".":
        assert NOT_SHARED not in compare(built / "new", path, "open")[0]


@pytest.mark.parametrize(
    ("steps", "reason", "shared_runs"),
    [
        ("initializer clone open run:2", "add_initializer", 0),
        ("operators open run:2", "custom operators", 0),
        ("profile open run:2", "enable_profiling", 0),
        ("entry:some.later.entry open run:2", "some.later.entry", 0),
        ("open override:2 run:2", "takes its 1 inputs, and got 2", 1),
        ("open-bytes run:2 run-entry:some.key run:2", "some.key", 1),
        ("open run-entry:gpu_graph_id bind-with-entry:some.key", "some.key", 1),
        ("newer-option open run:2", "entry 900", 0),
        ("open run:2 newer-session run:2 bind:2", "entry 901", 1),
    ],
)
def test_what_a_shared_model_cannot_honour_is_in_process(
    built, compare, scaling, steps, reason, shared_runs
):
    said, count = compare(built / "new", scaling, *steps.split(), LD_PRELOAD=built / "newer.so")
    warning, *_, summary = said.splitlines()
    assert NOT_SHARED in warning and reason in warning and count == shared_runs
    assert summary.startswith("pillion: not shared: ") and reason in summary


def test_a_model_with_a_seed_or_a_map_stays_in_process(built, compare, tmp_path):
    noise = "(float[N,L] x) => (float[N,L] y) { y = RandomUniformLike<seed = 3.0>(x) }"
    said, count = compare(built / "new", save(tmp_path / "m.onnx", noise), "open", "run:2", "run:2")
    assert "a seed of its own" in said and count == 0
    zip_map = """<ir_version: 8, opset_import: ["": 17, "ai.onnx.ml": 3]>
        graph (float[N,2] x) => (seq(map(int64, float)) y) {
            y = ai.onnx.ml.ZipMap<classlabels_int64s = [7, 8]>(x)
        }"""
    onnx.save(onnx.parser.parse_model(zip_map), tmp_path / "zip.onnx")
    assert "sequence, map" in compare(built / "new", "zip.onnx", "open", "describe")[0]


def test_python_and_cpp_with_the_same_options_share_one_copy(built, place):
    code = f"""import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
options.add_session_config_entry("session.x64quantprecision", "1")
onnxruntime.InferenceSession({str(DOUBLE)!r}, options).run(None, {{"x": [[1]]}})
"""
    place.environment["PILLION_SESSION_SETTINGS"] = '{"max_batch": 5, "run_timeout": 90.5}'
    keeping_models(place.folder)
    succeeded(place.python(code))
    same = "threads:1", "level:1", "entry:session.x64quantprecision"
    for steps in same, same[1:], same[:2], same[::2]:
        succeeded(place.pillion("run", built / "new", DOUBLE, *steps, "open", "run:1"))
    assert sorted(model["requests"] for model in place.status()["models"]) == [1, 1, 1, 2]


def test_a_session_outlasts_its_file_an_unload_and_its_daemon(built, place):
    model = shutil.copy(DOUBLE, place.folder)
    place.environment["ORT_DYLIB_PATH"] = str(REAL)
    steps = "open", *["run:1"] * 6, *["pause", "run:1", "run:1", "run:1"] * 2, "pause"

    def until_pause():
        return list(iter(lambda: program.stdout.readline() or "paused\n", "paused\n"))

    with place.spawn("run", built / "new", model, *steps) as program:
        expected = until_pause()[:3]
        os.unlink(model)
        succeeded(place.pillion("unload", place.status()["models"][0]["name"]))
        print(file=program.stdin, flush=True)
        assert until_pause() == expected
        os.kill(*place.daemons(), signal.SIGKILL)
        eventually(lambda: not place.daemons())
        print(file=program.stdin, flush=True)
        assert until_pause() == expected
        # The session has started this daemon, which must use the real library.
        assert [model["requests"] for model in place.status()["models"]] == [3]
        maps = Path(f"/proc/{place.status()['serving_pid']}/maps").read_text()
    assert REAL.name in maps and "libpillion_onnxruntime" not in maps


def test_a_model_goes_once_its_session_is_released(built, place):
    (place.folder / "pillion.toml").write_text('session_linger = "10ms"')
    succeeded(place.pillion("run", "true"))
    steps = "open", *["run:1"] * 6, "keep:100", "pause", "close", "pause", "show-kept"
    with place.spawn("run", built / "new", DOUBLE, *steps) as program:
        assert "paused\n" in iter(program.stdout.readline, "")
        assert len(place.status()["models"]) == 1
        print(file=program.stdin, flush=True)
        eventually(lambda: not place.status()["models"])
        assert "100 100 : 0 4 2" in program.communicate("\n", PATIENCE)[0]


def test_a_program_holds_no_weights(built, daemon):
    command = [PILLION, "run", built / "new", FIXTURES / "minilm.onnx", "open-bytes", "pause"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=daemon.environment, **pipes) as program:
        assert program.stdout.readline() == b"paused\n"
        status = Path(f"/proc/{program.pid}/status").read_text()
    size = (FIXTURES / "minilm.onnx").stat().st_size
    assert 1024 * int(re.search(r"RssAnon:\s*(\d+)", status)[1]) < size / 2


def test_a_rust_program_on_ort(compare):
    said = compare(ORT_PROGRAM, DOUBLE, ORT_DYLIB_PATH=REAL)
    assert said == (f"pillion: shared: {DOUBLE}\n", 2)


def test_a_program_that_is_given_the_librarys_path(daemon, place):
    library = succeeded(place.pillion("run", "printenv", "LD_PRELOAD")).strip()
    variables = {"ORT_DYLIB_PATH": library, "PILLION_ONNXRUNTIME": str(REAL)}
    options = {"capture_output": True, "text": True, "timeout": PATIENCE}
    before, environment = requests(daemon), {**daemon.environment, **variables}
    shared = subprocess.run([ORT_PROGRAM, DOUBLE], env=environment, **options)
    assert "[2.0, 4.0, 6.0, 8.0]" in succeeded(shared) and requests(daemon) == before + 2

    environment["PILLION_SOCKET"] = str(place.folder / "nobody")
    alone = subprocess.run([ORT_PROGRAM, DOUBLE], env=environment, **options)
    assert succeeded(alone) == shared.stdout and NOT_SHARED in alone.stderr
    environment["PILLION_ONNXRUNTIME"] = library
    lost = subprocess.run([ORT_PROGRAM, DOUBLE], env=environment, **options)
    assert lost.returncode != 0 and "set PILLION_ONNXRUNTIME" in lost.stderr


def test_sherpa_onnx_hears_the_same_speech(compare):
    code = f"""
import numpy as np, onnxruntime, sherpa_onnx
config = sherpa_onnx.VadModelConfig()
config.silero_vad.model, config.silero_vad.min_speech_duration = {str(VAD)!r}, 0.03
config.silero_vad.min_silence_duration, config.silero_vad.threshold = 0.03, 0.1
vad = sherpa_onnx.VadModel.create(config)
# A vowel, between silences.
time = np.arange(16000) / 16000
pitch = 2 * np.pi * (120 * time + 20 * time**2)
gain = lambda hertz: sum(np.exp(-(((hertz - it) / 150) ** 2)) for it in (700, 1200, 2600))
vowel = sum(gain(130 * n) * np.sin(n * pitch) for n in range(1, 30)) / 8
sound = np.float32([*0 * vowel, *vowel, *0 * vowel])
size = vad.window_size()
heard = [vad.is_speech(sound[at : at + size]) for at in range(0, 90 * 512, 512)]
assert any(heard) and not all(heard), heard
print(*heard, *onnxruntime.InferenceSession({str(DOUBLE)!r}).run(None, {{"x": [[1]]}}))
"""
    path = os.pathsep.join([str(INPUTS / "sherpa"), *sys.path])
    said, count = compare(sys.executable, "-c", code, PYTHONPATH=path)
    assert count == 91 and said.startswith("pillion: shared: ") and said.count("\n") == 1, said


def test_every_entry_that_changes_options_or_a_session_is_seen():
    text = re.sub(r"/\*.*?\*/|//[^\n]*", "", header("new").read_text(), flags=re.S)
    declarations = re.search(r"struct OrtApi \{(.*?)\n\};", text, re.S)[1].split(";")
    table = (ROOT / "client-ort/src/loader/table.rs").read_text()
    seen = set(re.findall(r"slot!\((\w+)\)|^ +(\w+): \w+::", table, re.M))
    seen = {watched or replaced for watched, replaced in seen}
    numbered = {int(slot) for slot in re.findall(r"^ +\((\d+), ", table, re.M)}
    changes = re.compile(r"(?<!const )Ort(SessionOptions|RunOptions|Session|IoBinding)\s*\*(?!\*)")
    unseen = {
        name: slot
        for slot, declaration in enumerate(declarations)
        for name in re.findall(r"(?:STATUS\(|CALL\s*\*)\s*(\w+)", declaration)[:1]
        if changes.search(declaration) and name not in seen and slot not in numbered
    }
    # The skeleton has the answer, since profiling keeps a model in process. ort-sys has an older
    # name for the other.
    assert unseen.keys() == {"SessionEndProfiling", "AddExternalInitializersFromFilesInMemory"}
    assert (declarations[380] + declarations[382]).count("ForInputs") == 2
