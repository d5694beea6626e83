"""`pillion.InferenceSession` with tensors on a GPU."""

import json
import os
from pathlib import Path

import library
import numpy as np
import pillion
import pytest
from library import FILLED, SHAPE, Tensor

DOUBLE = Path(__file__).parents[3] / ".cache/fixtures/double.onnx"
PROVIDER = {"hip": "MIGraphXExecutionProvider", "cuda": "CUDAExecutionProvider"}[library.API]
SETTINGS = {"max_batch": 1, "fallback": False, "pad": {"axis": 1, "buckets": [64]}}

pytestmark = pytest.mark.filterwarnings("error")


def open_session(**options):
    providers = [(PROVIDER, {"use_tf32": 0, **options})]
    return pillion.InferenceSession(DOUBLE, providers=providers, settings=SETTINGS)


def test_a_session_that_asks_for_cuda_gets_any_gpu_and_tf32_on_nvidias(client):
    session = pillion.InferenceSession(DOUBLE, None, ["CUDAExecutionProvider"], settings=SETTINGS)
    assert (session.run(None, {"x": np.ones(SHAPE, np.float32)})[0] == 2).all()
    assert session.get_providers()[0] == PROVIDER
    if library.API == "cuda" and "STAND_IN_MACHINE" in os.environ:
        log, pid = Path(os.environ["STAND_IN_MACHINE"], "events"), client.status()["serving_pid"]
        events = map(json.loads, log.read_text().split("\n")[:-1])
        made = [it for it in events if it["point"] == "create_session" and it["pid"] == pid]
        assert ["use_tf32=1" in event["detail"] for event in (made[0], made[-1])] == [False, True]


def test_the_first_run_that_the_cpu_answers_is_warned_of():
    if library.API != "hip":
        pytest.skip("only MIGraphX compiles for each shape")
    session = pillion.InferenceSession(DOUBLE, providers=[PROVIDER], settings={"max_batch": 1})
    with pytest.warns(RuntimeWarning, match="runs on the CPU.*no program for this shape"):
        assert session.run(None, {"x": [[1, 2, 3]]})[0].tolist() == [[2, 4, 6]]
    assert session.run(None, {"x": [[1]]})[0].tolist() == [[2]]


def test_a_binding_keeps_its_outputs_on_the_gpu():
    session, x = open_session(), np.ones(SHAPE, np.float32)
    assert session.get_providers()[0] == PROVIDER
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    x[...] = 0
    binding.bind_output("y", "cuda")
    outputs = []
    for _ in range(3):
        session.run_with_iobinding(binding)
        outputs += binding.get_outputs()
        binding.bind_ortvalue_input("x", outputs[-1])
    for power, y in enumerate(outputs, 1):
        assert (y.device_name(), y.shape(), y.data_type()) == ("cuda", [1, 64], "tensor(float)")
        assert (y.numpy() == 2**power).all()
    assert (binding.copy_outputs_to_cpu()[0] == 8).all()
    assert (session.run(None, {"x": outputs[-1]})[0] == 16).all()


@pytest.mark.parametrize("allocate", [library.allocate, library.map_pages])
@pytest.mark.parametrize("is_named", [False, True])
def test_a_binding_of_addresses_follows_the_programs_stream(allocate, is_named):
    stream = library.new_stream()
    session = open_session(**({"user_compute_stream": str(stream)} if is_named else {}))
    x, y = (Tensor(allocate=allocate, stream=stream) for _ in range(2))
    binding = session.io_binding()
    binding.bind_input("x", "cuda", 0, np.float32, SHAPE, x.address)
    binding.bind_output("y", "cuda", 0, 1, SHAPE, y.address)
    for byte in 0x30, 0x31:
        value = x.fill(byte)
        if not is_named:
            binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        assert (y.read() == 2 * value).all() and binding.get_outputs()[0].data_ptr() == y.address


def test_run_takes_a_librarys_tensor():
    assert (open_session().run(None, {"x": library.ByInterface()})[0] == 2 * FILLED).all()
