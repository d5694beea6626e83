"""On the real MIGraphX's `ref` target, each operator case is equal, or is kept off MIGraphX.

That shows nothing of the `gpu` target's kernels. `make test-operators` prints the counts.
"""

import collections
import json
import os
import subprocess
import warnings
from pathlib import Path

import numpy as np
import onnx
import pillion
import pytest
from further_cases import further_cases
from harness import MIGRAPHX_RUN, ROOT, direct
from onnx.backend.test.case.node import collect_testcases
from test_operators import prepare

RUNNER = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"), "debug/examples/run_on_ref")
# For float16, ONNX Runtime rounds only once.
TOLERANCES = {2: (1e-2, 1e-3), 4: (2e-3, 1e-5), 8: (2e-3, 1e-5)}


class Runner:
    """Applies the daemon's rules and rewrites, but not its check. It is quicker than a load."""

    def __init__(self, folder):
        self.path, self.process = folder / "case.onnx", None

    def outcome(self, model, feeds, expected):
        if self.process is None:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            command = [MIGRAPHX_RUN, RUNNER]
            self.process = subprocess.Popen(command, stderr=subprocess.DEVNULL, text=True, **pipes)
        onnx.save(model, self.path)
        for at, array in enumerate(feeds.values()):
            self.path.with_name(f"input{at}").write_bytes(array.tobytes())
        shapes = [array.shape for array in feeds.values()]
        print(json.dumps([str(self.path), shapes]), file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            self.close()
            return "different"
        if isinstance(shapes := json.loads(line), str):
            return "kept off by a rule" if shapes.startswith("by a rule") else "refused by MIGraphX"
        for at, (shape, right) in enumerate(zip(shapes, expected.values(), strict=True)):
            given = np.fromfile(self.path.with_name(f"output{at}"), right.dtype)
            if tuple(shape) != right.shape or not is_equal(given, right.ravel()):
                return "different"
        return "equal"

    def close(self):
        if self.process:
            self.process.communicate()
        self.process = None


def is_equal(given, right):
    if given.shape != right.shape or right.dtype.kind != "f":
        return np.array_equal(given, right)
    return np.allclose(given, right, *TOLERANCES[right.itemsize], equal_nan=True)


def with_constants(name, model, feeds, expected):
    """The case, and the same with all inputs but the first stored, as real models have them."""
    yield name, model, feeds, expected
    if len(feeds) > 1 and all(array.dtype.kind != "U" for array in feeds.values()):
        (first, x), *others = feeds.items()
        stored = onnx.ModelProto.FromString(model.SerializeToString())
        stored.graph.initializer.extend(onnx.numpy_helper.from_array(it, n) for n, it in others)
        del stored.graph.input[1:]
        yield f"{name}, with constants", stored, {first: x}, expected


def of_onnx():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = sorted(collect_testcases(None), key=lambda case: case.name)
    prepared = ((case, prepare(case)) for case in cases)
    return [(case.name, case.model, *it) for case, it in prepared if it]


def of_our_own():
    for name, model, feeds in further_cases():
        yield name, model, feeds, direct(model.SerializeToString())(feeds)


@pytest.mark.parametrize("source", ["onnx", "our own"])
def test_no_case_differs_in_silence(start, tmp_path, source):
    cases = of_onnx() if source == "onnx" else of_our_own()
    runner, outcomes, silent = Runner(tmp_path), collections.Counter(), []
    daemon = start("--engine", "migraphx-ref", prefix=[MIGRAPHX_RUN])
    with pillion.connect(daemon.socket) as client:
        for name, *case in (it for plain in cases for it in with_constants(*plain)):
            if (outcome := runner.outcome(*case)) == "different":
                try:
                    client.load(runner.path, name="case", batch=False, fallback=False)
                    silent.append(name)
                except pillion.ModelError as error:
                    print(" ".join(name.split()), error, sep=": ")
                    outcome = "kept off by the check"
            outcomes[outcome] += 1
    runner.close()
    print(f"{source}: {outcomes.total()} cases: {dict(outcomes)}")
    assert not silent, "\n".join(silent)
    assert outcomes["equal"] > outcomes.total() / 2


@pytest.mark.parametrize(
    "words",
    [
        "pads = [1, 1, 1, 1], output_padding = [1, 1]",
        'y = Loop ("", yes',
        "y = Softmax (x) in opset 11",
        "y = LogSoftmax",
        "y = Softplus",
        "y = Mish",
        "y = Equal",
        "y = Cast",
        "y = Upsample",
        "DynamicQuantizeLinear",
    ],
)
def test_what_is_rewritten_runs_on_migraphx(tmp_path, words):
    runner, cases = Runner(tmp_path), [it for it in further_cases() if words in it[0]]
    outcomes = {
        runner.outcome(m, feeds, direct(m.SerializeToString())(feeds)) for _, m, feeds in cases
    }
    runner.close()
    assert outcomes == {"equal"}
