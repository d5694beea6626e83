"""What `pillion run` says when its command ends, and what it does to the command's environment."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import onnxruntime
import pytest
from harness import FIXTURES, PATIENCE, PILLION, assert_fails, succeeded
from test_run import DOUBLE
from test_run import place as place

SHARED = f"pillion: shared: {FIXTURES / 'double.onnx'}\n"
NOTHING = "pillion: nothing was shared"


@pytest.fixture(autouse=True)
def with_summary(place):
    del place.environment["PILLION_QUIET"]


def test_it_covers_every_process_once(place):
    code = f"""{DOUBLE}
import subprocess, sys
options = onnxruntime.SessionOptions()
options.enable_profiling = True
onnxruntime.InferenceSession(open(session._model_path, "rb").read(), options)
subprocess.run([{str(PILLION)!r}, "run", sys.executable, "-c", {DOUBLE!r}])
sys.exit(3)
"""
    result = place.pillion("run", sys.executable, "-W", "ignore", "-c", code)
    size = (FIXTURES / "double.onnx").stat().st_size
    own = f"a model of {size} bytes (a shared model cannot honour enable_profiling)"
    assert (result.returncode, result.stderr) == (3, f"{SHARED}pillion: not shared: {own}\n")


def test_it_comes_before_the_command_has_ended(place):
    script = '"$0" run "$1" -c "$2" 2>&1; echo ended'
    command = ["sh", "-c", script, PILLION, sys.executable, DOUBLE]
    printed = subprocess.check_output(command, env=place.environment, text=True, timeout=PATIENCE)
    assert printed == f"{SHARED}ended\n"


def test_a_command_that_is_killed_has_one_too(place):
    result = place.python(f"{DOUBLE}import os; os.kill(os.getpid(), 9)")
    assert (result.returncode, result.stderr) == (-signal.SIGKILL, SHARED)


def test_the_command_has_no_further_child(place):
    code = "import os\ntry: os.wait()\nexcept ChildProcessError: raise SystemExit(7)"
    result = place.python(code)
    assert result.returncode == 7 and result.stderr.startswith(NOTHING)


def test_a_command_that_cannot_start_has_none(place):
    result = place.pillion("run", "no-such-program")
    assert_fails(result, "no-such-program")
    assert "shared" not in result.stderr


def test_a_program_with_onnxruntime_inside_it_is_named(place):
    (library,) = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*")
    program = Path(shutil.copy(shutil.which("true"), place.folder / "static"))
    program.write_bytes(program.read_bytes() + library.read_bytes())
    place.environment["PATH"] += f":{place.folder}"
    assert "static (it has ONNX Runtime linked statically" in place.pillion("run", "static").stderr
    assert place.pillion("run", PILLION, "--version").stderr.startswith(NOTHING)


def test_other_preloads_stay_and_the_library_can_be_left_out(place):
    place.environment |= {"LD_PRELOAD": "libm.so.6", "ORT_DYLIB_PATH": "real.so"}
    show = "printenv", "LD_PRELOAD", "ORT_DYLIB_PATH", "PILLION_ONNXRUNTIME"
    preloaded, ours, real = succeeded(place.pillion("run", PILLION, "run", *show)).split()
    assert (preloaded, real) == (f"{ours}:libm.so.6", "real.so")
    assert succeeded(place.pillion("run", "--no-preload", *show[:3])) == "libm.so.6\nreal.so\n"


def test_a_program_under_address_sanitizer_still_starts(place):
    command = ["cc", "-fsanitize=address", "-x", "c", "-", "-o", place.folder / "checked"]
    subprocess.run(command, input=b"int main(void) { return 5; }", check=True)
    assert place.pillion("run", "./checked").returncode == 5


def test_an_installation_whose_path_has_a_space(place):
    library = succeeded(place.pillion("run", "printenv", "LD_PRELOAD")).strip()
    prefix = place.folder / "my programs"
    for source, folder in (PILLION, "bin"), (library, "lib/pillion"):
        os.makedirs(prefix / folder)
        shutil.copy(source, prefix / folder)
    command = [prefix / "bin/pillion", "run", "cat", "/proc/self/maps"]
    maps = subprocess.check_output(command, env=place.environment, text=True, timeout=PATIENCE)
    assert f"{prefix}/lib/pillion/libpillion_onnxruntime.so" in maps and "libgcc" not in maps
