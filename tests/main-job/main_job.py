"""What every way to install pillion must be able to do: two processes share a model.

Each program here takes the path of `double.onnx` and a number, prints the model's answer for that
number and the next, and keeps the model until its input ends.
"""

import json
import subprocess
from pathlib import Path

HERE = Path(__file__).resolve().parent
PYTHON_PROGRAM = HERE / "onnxruntime_program.py"
PATIENCE = 300


def assert_two_share_a_model(program, pillion, **options):
    """Both are commands: one of these programs with its model, and `pillion`."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen([*program, "1"], **pipes, **options) as first,
        subprocess.Popen([*program, "20"], **pipes, **options) as second,
    ):
        answers = first.stdout.readline(), second.stdout.readline()
        status = subprocess.check_output(
            [*pillion, "status", "--json"], timeout=PATIENCE, **options
        )
    assert answers == ("2 4\n", "40 42\n")
    assert (first.returncode, second.returncode) == (0, 0)
    (model,) = (model for model in json.loads(status)["models"] if model["clients"])
    assert len({client["pid"] for client in model["clients"]}) == 2
    assert model["requests"] >= 2


def compile_c(name, program, *flags):
    command = "cc", "-Wall", "-Wextra", "-Werror", HERE / name, "-o", program, *flags
    subprocess.run(command, check=True, timeout=PATIENCE)
    return program


def compile_onnxruntime_program(program, *flags):
    header = next(HERE.parents[1].glob(".cache/c-api/old/include/**/onnxruntime_c_api.h"))
    return compile_c("onnxruntime_program.c", program, "-isystem", header.parent, *flags, "-ldl")
