"""Sessions that ask for a GPU, with a daemon that has none."""

import sys

import onnxruntime
import pillion
import pytest
from harness import FIXTURES, succeeded

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
DOUBLE = FIXTURES / "double.onnx"

# Makes the installed onnxruntime look like a build for CUDA, which finds a GPU or does not.
PROGRAM = """
import sys, onnxruntime, pillion
_, path, module, build, way = sys.argv
CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
real = getattr(onnxruntime.InferenceSession, "_real_class", onnxruntime.InferenceSession)
create, run, own_runs = real._create_inference_session, real.run, []

def create_on_gpu(self, providers, *rest):
    create(self, [CPU], None)
    if build == "gpu" and providers == [(CUDA, {"device_id": 1})]:
        self._providers = [CUDA, CPU]

real._create_inference_session = create_on_gpu
real.run = lambda *given: own_runs.append(1) or run(*given)
if build != "cpu":
    onnxruntime.get_available_providers = lambda: [CUDA, CPU]

providers = [(CUDA, {"device_id": 1})]
session = sys.modules[module].InferenceSession(path, providers=providers if way == "new" else None)
if way == "set":
    session.set_providers(providers)
answers = [session.run(None, {"x": [[1.0]]})[0].item() for _ in range(3)]
print(session.get_providers()[0], answers, len(own_runs))
"""


def run(daemon, code, *arguments):
    python = sys.executable, "-W", "always", "-c", code, DOUBLE
    return daemon.run("run", "--", *python, *arguments)


@pytest.mark.parametrize("way", ["new", "set"])
@pytest.mark.parametrize("module", ["onnxruntime", "pillion"])
def test_a_program_keeps_its_own_gpu(daemon, module, way):
    result = run(daemon, PROGRAM, module, "gpu", way)
    assert succeeded(result) == "CUDAExecutionProvider [2.0, 2.0, 2.0] 3\n"
    assert result.stderr.count("RuntimeWarning") == 1, result.stderr
    assert result.stderr.startswith("<string>:") and "stays on the GPU" in result.stderr


@pytest.mark.parametrize("build", ["cpu", "finds no gpu"])
def test_a_program_with_no_gpu_of_its_own_shares_and_is_told(daemon, build):
    result = run(daemon, PROGRAM, "onnxruntime", build, "new")
    assert succeeded(result) == "CPUExecutionProvider [2.0, 2.0, 2.0] 0\n"
    assert result.stderr.count("runs on the CPU, and not on CUDAExecutionProvider") == 1


def test_tf32_is_on_as_it_would_be_in_process(daemon, monkeypatch):
    load, asked = pillion.Client._load_file, []

    def note_precision(client, model, name, settings, is_session):
        asked.append(settings.get("precision"))
        return load(client, model, name, settings, is_session)

    def precision(*arguments, options=None, **keywords):
        with pytest.warns(RuntimeWarning, match="runs on the CPU"):
            pillion.InferenceSession(DOUBLE, options, *arguments, socket=daemon.socket, **keywords)
        return asked.pop()

    monkeypatch.setattr(pillion.Client, "_load_file", note_precision)
    for providers in [CUDA], [(CUDA, {"use_tf32": 1})], ["TensorrtExecutionProvider", CUDA, CPU]:
        assert precision(providers) == "tf32", providers
    for providers in [(CUDA, {"use_tf32": False})], ["MIGraphXExecutionProvider", CPU, CUDA]:
        assert precision(providers) is None, providers
    assert precision([CUDA, CPU], [{"use_tf32": "0"}, {}]) is None
    assert precision([("MIGraphXExecutionProvider", {"migraphx_fp16_enable": "1"})]) == "fp16"
    assert precision([CUDA], settings={"precision": "fp32"}) == "fp32"

    options, policies = onnxruntime.SessionOptions(), onnxruntime.OrtExecutionProviderDevicePolicy
    with monkeypatch.context() as build:
        build.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, CPU])
        options.set_provider_selection_policy(policies.PREFER_GPU)
    assert precision(options=options) == "tf32"

    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert precision([CUDA]) is None
