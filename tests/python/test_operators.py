"""The operator cases of the `onnx` package that ONNX Runtime passes also pass through pillion."""

import random
import warnings

import numpy as np
import onnx
from harness import direct
from onnx.backend.test.case.node import collect_testcases

SAMPLE = 120


def as_array(value):
    """None for what is not a tensor of a type that both NumPy and pillion have."""
    if isinstance(value, onnx.TensorProto):
        value = onnx.numpy_helper.to_array(value)
    if not isinstance(value, np.ndarray | np.generic):
        return None
    array = np.asarray(value)
    return array if array.dtype.kind in "biufOU" and array.dtype.isbuiltin != 2 else None


def as_saved(array):
    return array.astype(str) if array.dtype.kind == "O" else array


def matches(case, actual, expected):
    actual, expected = as_saved(actual), as_saved(expected)
    if actual.shape != expected.shape or actual.dtype.kind != expected.dtype.kind:
        return False
    if expected.dtype.kind != "f":
        return np.array_equal(actual, expected)
    return actual.dtype == expected.dtype and np.allclose(
        actual, expected, case.rtol, case.atol, True
    )


def passes(case, outputs, expected):
    return all(matches(case, outputs[name], array) for name, array in expected.items())


def prepare(case):
    """The case's inputs and outputs, if ONNX Runtime called directly gets it right."""
    graph, (inputs, outputs) = case.model.graph, case.data_sets[0]
    feeds = {port.name: as_array(value) for port, value in zip(graph.input, inputs, strict=False)}
    expected = {
        port.name: as_array(value) for port, value in zip(graph.output, outputs, strict=False)
    }
    ports = [*graph.input, *graph.output]
    if any(array is None for array in [*feeds.values(), *expected.values()]) or not all(
        port.type.HasField("tensor_type") for port in ports
    ):
        return None
    try:
        is_right = passes(case, direct(case.model.SerializeToString())(feeds), expected)
    except Exception:
        return None
    return (
        ({name: as_saved(array) for name, array in feeds.items()}, expected) if is_right else None
    )


def test_operator_cases(daemon, tmp_path, request):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = sorted(collect_testcases(None), key=lambda case: case.name)
    random.Random(1).shuffle(cases)
    wanted = len(cases) if request.config.getoption("--all-operators") else SAMPLE

    tried, failures = 0, []
    for case in cases:
        if tried == wanted or not (prepared := prepare(case)):
            continue
        tried += 1
        feeds, expected = prepared
        onnx.save(case.model, tmp_path / "case.onnx")
        try:
            daemon.load("case.onnx")
            # By the second run every output's shape is known, so it is written in place.
            for _ in range(2):
                assert passes(case, daemon.infer("case", feeds)[0], expected), "wrong answer"
        except AssertionError as error:
            failures.append(f"{case.name}: {error}")
    print(f"{tried - len(failures)} of {tried} operator cases agree, out of {len(cases)} in onnx")
    assert tried >= SAMPLE and not failures, "\n".join(failures)
