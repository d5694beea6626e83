"""A session's IO binding on the host. tests/python/on_gpu has it with a GPU."""

import numpy as np
import onnxruntime
import pillion
import pytest
from harness import FIXTURES
from onnxruntime import OrtValue

PAIR = FIXTURES / "pair.onnx"


def use(session):
    """Binds in each way, and gives what comes of it."""
    a, b = np.arange(6, dtype=np.float32).reshape(2, 3), np.ones((2, 3), np.float32)
    first, second = (output.name for output in session.get_outputs())
    binding, seen = session.io_binding(), []

    def run():
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        outputs = binding.get_outputs()
        seen.append([(type(it), it.device_name(), it.data_type(), it.shape()) for it in outputs])
        seen.append([array.tolist() for array in binding.copy_outputs_to_cpu()])
        return outputs

    binding.bind_cpu_input("a", a)
    binding.bind_input("b", "cpu", 0, np.float32, b.shape, b.ctypes.data)
    binding.bind_output(second)
    binding.bind_output(first, "cpu")
    last, earlier = run()

    binding.clear_binding_inputs()
    binding.clear_binding_outputs()
    binding.bind_ortvalue_input("a", earlier)
    binding.bind_ortvalue_input("b", OrtValue.ortvalue_from_numpy(b))
    value = OrtValue.ortvalue_from_shape_and_type(earlier.shape(), np.float32)
    array = np.empty_like(last.numpy())
    binding.bind_ortvalue_output(first, value)
    binding.bind_output(second, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
    for _ in range(2):
        b += 1
        run()
        seen.append([value.numpy().tolist(), array.tolist()])
    outputs = session.run_with_ort_values([first], {"a": earlier, "b": value})
    return [*seen, [output.numpy().tolist() for output in outputs]]


def test_it_does_what_onnxruntimes_does(daemon):
    shared = pillion.InferenceSession(PAIR, socket=daemon.socket)
    assert use(shared) == use(onnxruntime.InferenceSession(PAIR))
    assert [model["requests"] for model in daemon.models().values()] == [4]


def test_a_mistake_is_named(daemon):
    session, other = (pillion.InferenceSession(PAIR, socket=daemon.socket) for _ in range(2))
    binding = session.io_binding()
    for words, mistake in [
        ("no outputs yet", binding.get_outputs),
        ("bind at least one", lambda: session.run_with_iobinding(binding)),
        ("another session's", lambda: other.run_with_iobinding(binding)),
        ("address, got 0", lambda: binding.bind_input("a", "cpu", 0, np.float32, [1], 0)),
        ("lengths of 0 or more", lambda: binding.bind_input("a", "cpu", 0, np.float32, [-1], 8)),
        ("ONNX's type 8", lambda: binding.bind_input("a", "cpu", 0, 8, [1], 8)),
        ("no GPU has memory", lambda: binding.bind_input("a", "cuda", 0, 1, [1], 8)),
        ("needs `element_type`", lambda: binding.bind_output("y", buffer_ptr=8)),
        ("expected the device", lambda: binding.bind_output("y", "dml")),
    ]:
        with pytest.raises(pillion.InvalidRequest, match=words):
            mistake()
