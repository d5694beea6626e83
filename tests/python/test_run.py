"""`pillion run`, and the daemon that it starts."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pillion as package
import pytest
from harness import (
    FIXTURES,
    PATIENCE,
    PILLION,
    ROOT,
    assert_fails,
    eventually,
    pillion,
    save,
    succeeded,
)

RAPIDOCR = ROOT / "tests/bench/rapidocr"
DOUBLE = f"""
import onnxruntime
session = onnxruntime.InferenceSession({str(FIXTURES / "double.onnx")!r})
"""
PRINT_DOUBLED = DOUBLE + "print(session.run(None, {'x': [[1, 2]]})[0].tolist(), flush=True)\n"
DOUBLED = "[[2.0, 4.0]]\n"


class Place:
    """A user's own folder, with the default socket in it."""

    def __init__(self, folder):
        self.folder, self.socket = folder, folder / "pillion/pillion.sock"
        self.environment = {**os.environ, "XDG_RUNTIME_DIR": str(folder)}
        self.environment["PILLION_CACHE_DIR"] = str(folder / "cache")
        self.environment["PILLION_QUIET"] = "1"
        self.environment.pop("PILLION_SOCKET", None)

    def pillion(self, *arguments):
        return pillion(*arguments, env=self.environment, cwd=self.folder, input="")

    def python(self, code, *arguments):
        return self.pillion("run", "--", sys.executable, "-c", code, *arguments)

    def spawn(self, *arguments):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return subprocess.Popen([PILLION, *arguments], env=self.environment, **pipes)

    def status(self):
        return json.loads(succeeded(self.pillion("status", "--json")))

    def daemons(self):
        """The ids of those that `pillion run` started in this folder, less their children."""
        parents = {}
        for process in Path("/proc").glob("[0-9]*"):
            try:
                words = (process / "cmdline").read_bytes().split(b"\0")
                parent = int((process / "stat").read_bytes().rsplit(b")", 1)[1].split()[1])
            except OSError:
                continue
            if b"--idle-exit" in words and words[-2].startswith(bytes(self.folder) + b"/"):
                parents[int(process.name)] = parent
        return [pid for pid, parent in parents.items() if parent not in parents]

    def python_with(self, *packages):
        """A Python that has only those packages."""
        folder = self.folder / "packages"
        folder.mkdir()
        for path in (Path(given.__file__).parent for given in packages):
            for part in path.parent.glob(f"{path.name}*"):
                (folder / part.name).symlink_to(part)
        self.environment["PYTHONPATH"] = str(folder)
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", self.folder / "bare"])
        return self.folder / "bare/bin/python"


@pytest.fixture
def place(tmp_path_factory):
    # A test's own folder has too long a name for a socket below it.
    place = Place(tmp_path_factory.mktemp("run"))
    yield place
    for daemon in place.daemons():
        os.kill(daemon, signal.SIGKILL)
    eventually(lambda: not place.daemons())


def test_an_unchanged_program_and_its_children_use_the_daemon(place):
    code = f"""{PRINT_DOUBLED}
import os, subprocess, sys, pillion
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
assert type(session) is InferenceSession and isinstance(session, pillion.InferenceSession)
subprocess.run([sys.executable, "-c", {PRINT_DOUBLED!r}], cwd="/")
if os.fork() == 0:
    print(session.run(None, {{"x": [[1, 2]]}})[0].tolist(), flush=True)
    os._exit(0)
os.wait()
"""
    result = place.python(code)
    assert (succeeded(result), result.stderr) == (DOUBLED * 3, "")
    assert [model["requests"] for model in place.status()["models"]] == [3]
    assert "listening" in Path(f"{place.socket}.log").read_text()


def test_the_command_takes_over_the_process(place):
    code = "import os\ntry: os.wait()\nexcept ChildProcessError: raise SystemExit(7)"
    assert place.python(code).returncode == 7
    with place.spawn("run", "sh", "-c", "echo $$; read line") as shell:
        assert int(shell.stdout.readline()) == shell.pid
        shell.terminate()
        assert shell.wait(PATIENCE) == -signal.SIGTERM
    assert os.getsid(*place.daemons()) != os.getsid(0)
    assert_fails(place.pillion("run", "--", "no-such-program"), "no-such-program")
    assert place.pillion("run").returncode == 2


def test_a_relative_socket_still_serves_after_a_change_of_folder(place):
    command = [sys.executable, "-c", "import os; os.chdir('/')" + PRINT_DOUBLED]
    assert succeeded(place.pillion("run", "--socket", "new/s", "--", *command)) == DOUBLED
    assert (place.folder / "new/s.log").exists()


def test_the_program_keeps_an_idle_daemon_for_as_long_as_it_lives(place):
    with place.spawn("serve", "--idle-exit", "3s") as daemon:
        package.connect(place.socket, timeout=PATIENCE).close()
        with place.spawn("run", "sh", "-c", "echo; read line") as program:
            program.stdout.readline()
            # Past the time that a connection has for its greeting, too.
            with pytest.raises(subprocess.TimeoutExpired):
                daemon.wait(14)
        assert daemon.wait(PATIENCE) == 0
    assert not place.socket.exists()
    assert place.pillion("serve", "--idle-exit", "0s").returncode == 2


@pytest.mark.parametrize("old_idle_time", [None, "1ms", "20ms"])
def test_eight_at_once_end_up_with_one_daemon(place, old_idle_time):
    old = old_idle_time and place.spawn("serve", "--idle-exit", old_idle_time)
    if old:
        eventually(lambda: place.socket.exists() or old.poll() is not None)
    programs = [place.spawn("run", "sh", "-c", "echo; read line") for _ in range(8)]
    assert [program.stdout.readline() for program in programs] == ["\n"] * 8
    ids = sorted(program.pid for program in programs)
    eventually(
        lambda: sorted(p["pid"] for p in place.status()["clients"] if p["pid"] in ids) == ids
    )
    expected = 0 if old and place.status()["pid"] == old.pid else 1
    eventually(lambda: len(place.daemons()) == expected)
    for process in filter(None, [*programs, old]):
        process.communicate(timeout=PATIENCE)


def test_a_daemon_that_cannot_start_says_why(place):
    (place.folder / "taken").write_text("")
    assert_fails(place.pillion("run", "--socket", "taken", "true"), "not a socket", "taken.log")


def test_a_hook_folder_that_others_can_write_is_refused(place):
    hook = Path(succeeded(place.pillion("run", "printenv", "PYTHONPATH")).strip().split(":")[0])
    for folder in (hook, hook.parent):
        assert folder.stat().st_mode & 0o077 == 0
        folder.chmod(0o777)
        assert_fails(place.pillion("run", "true"), str(folder), "only this user")
        folder.chmod(0o700)


def test_another_sitecustomize_still_runs_once(place):
    (place.folder / "site").mkdir()
    (place.folder / "site/sitecustomize.py").write_text("print('mine'); MARK = 1")
    inherited = filter(None, [os.environ.get("PYTHONPATH")])
    place.environment["PYTHONPATH"] = ":".join([str(place.folder / "site"), *inherited])
    code = "from sitecustomize import MARK" + PRINT_DOUBLED
    nested = place.pillion("run", PILLION, "run", sys.executable, "-c", code)
    assert succeeded(nested) == "mine\n" + DOUBLED
    assert len(place.status()["models"]) == 1


def test_a_python_without_onnxruntime_gets_a_stand_in(place):
    code = f"""{PRINT_DOUBLED}
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
options = onnxruntime.SessionOptions()
options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
options.add_session_config_entry("session.x64quantprecision", "1")
onnxruntime.set_default_logger_severity(3)
onnxruntime.InferenceSession(session._model_path, options, onnxruntime.get_available_providers())
assert onnxruntime.get_device() == "CPU" and not hasattr(onnxruntime, "OrtValue")
options.register_custom_ops_library("ops.so")
onnxruntime.InferenceSession(session._model_path, options)
"""
    result = place.pillion("run", place.python_with(np, package), "-c", code)
    assert result.stdout == DOUBLED
    assert_fails(result, "cannot honour register_custom_ops_library")


def test_a_python_without_pillion_is_told_so_at_the_import(place):
    result = place.pillion("run", place.python_with(), "-c", "print(1); import onnxruntime")
    assert result.stdout == "1\n"
    assert_fails(result, "ImportError", "needs the pillion package", "bare/bin/python")


def test_a_model_that_pillion_refuses_runs_in_process_with_a_warning(place):
    zip_map = """<ir_version: 8, opset_import: ["": 17, "ai.onnx.ml": 3]>
        graph (float[N,2] x) => (seq(map(int64, float)) y) {
            y = ai.onnx.ml.ZipMap<classlabels_int64s = [7, 8]>(x)
        }"""
    onnx.save(onnx.parser.parse_model(zip_map), place.folder / "zip.onnx")
    code = f"""{DOUBLE}
options = onnxruntime.SessionOptions()
options.optimized_model_filepath = "double.ort"
onnxruntime.InferenceSession(session._model_path, options)
for path in ("zip.onnx", "double.ort"):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    outputs = session.run(None, {{"x": [[1, 2]]}})
    print(session.get_inputs()[0].name, session.get_providers(), *outputs)
"""
    result = place.python(code)
    start = "x ['CPUExecutionProvider']"
    assert succeeded(result) == f"{start} [{{7: 1.0, 8: 2.0}}]\n{start} [[2. 4.]]\n"
    assert result.stderr.count("is not shared") == 3
    assert "sequence, map" in result.stderr and "optimized_model_filepath" in result.stderr


def test_what_a_shared_model_cannot_do_goes_to_the_real_session(place):
    text = "(float[N] x, float[1] factor) => (float[N] y) { y = Mul(x, factor) }"
    save(place.folder / "m.onnx", text, factor=np.float32([2]))
    code = """
import numpy, onnxruntime
x, five = numpy.float32([1]), numpy.float32([5])
session = onnxruntime.InferenceSession("m.onnx")
binding = session.io_binding()
binding.bind_cpu_input("x", x)
binding.bind_ortvalue_input("factor", onnxruntime.OrtValue.ortvalue_from_numpy(five))
binding.bind_output("y")
session.run_with_iobinding(binding)
options, value = onnxruntime.SessionOptions(), onnxruntime.OrtValue.ortvalue_from_numpy(five)
options.add_initializer("factor", value)
print(*session.run(None, {"x": x}), *binding.copy_outputs_to_cpu(),
      *session.run(None, {"x": x, "factor": five}),
      *onnxruntime.InferenceSession("m.onnx", options).run(None, {"x": x}))
"""
    result = place.python(code)
    assert succeeded(result) == "[2.] [5.] [5.] [5.]\n"
    assert "['factor']" in result.stderr and "add_initializer" in result.stderr
    assert [model["requests"] for model in place.status()["models"]] == [1]


def test_a_program_catches_onnxruntimes_errors(place):
    code = f"""{DOUBLE}
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument, NoSuchFile
with pytest.raises(InvalidArgument):
    session.run(None, {{"x": [1]}})
with pytest.raises(NoSuchFile):
    onnxruntime.InferenceSession("absent.onnx")
"""
    result = place.python(code)
    assert (succeeded(result), result.stderr) == ("", "")


def test_rapidocr_reads_the_same_text_as_without_pillion(place, monkeypatch):
    monkeypatch.syspath_prepend(RAPIDOCR)
    import picture

    command = [sys.executable, RAPIDOCR / "worker.py", picture.draw(place.folder / "p.png"), "-1"]
    options = {"input": "", "capture_output": True, "text": True, "timeout": PATIENCE}
    alone = succeeded(subprocess.run(command, **options))
    shared = place.pillion("run", "--", *command)
    assert json.loads(succeeded(shared)) == json.loads(alone) == picture.LINES
    assert "not shared" not in shared.stderr
    assert [model["requests"] > 0 for model in place.status()["models"]] == [True] * 3


@pytest.mark.parametrize("end", [signal.SIGTERM, signal.SIGKILL])
def test_a_daemon_that_was_stopped_is_started_again(place, end):
    code = f"{PRINT_DOUBLED}input()\n{PRINT_DOUBLED.removeprefix(DOUBLE)}"
    with place.spawn("run", "--", sys.executable, "-c", code) as program:
        assert program.stdout.readline() == DOUBLED
        (daemon,) = place.daemons()
        os.kill(daemon, end)
        eventually(lambda: not place.daemons())
        assert program.communicate("\n", PATIENCE)[0] == DOUBLED
