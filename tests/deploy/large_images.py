"""The builder's stage, the variant with Python, and the ROCm target as far as MIGraphX's `ref`.

Only `make test-images` runs these.
"""

import json
from pathlib import Path

import containers
import numpy as np
import pytest
from containers import BUILD_PATIENCE, CONFINED, docker, run, started

pytestmark = pytest.mark.usefixtures("has_docker")

MODEL_PY = """
import six
import triton_python_backend_utils as utils

class TritonPythonModel:
    def execute(self, requests):
        inputs = [utils.get_input_tensor_by_name(it, "x").as_numpy() for it in requests]
        return [utils.InferenceResponse([utils.Tensor("y", 2 * x)]) for x in inputs]
"""


def assert_serves(image, models, engine):
    (models / "pillion.toml").write_text("models.double.fallback = false")
    command = "serve", "/models", f"--engine={engine}", "--config=/models/pillion.toml"
    with started(*CONFINED, f"--volume={models}:/models", image, *command) as daemon:
        containers.wait_until_ready(daemon)
        # It fails until this shape is compiled.
        infer = "pillion", "infer", "double", "/models/x.npy", "--output=/models/y.npy"
        containers.eventually(lambda: not docker("exec", daemon, *infer, check=False).returncode)
        status = json.loads(docker("exec", daemon, "pillion", "status", "--json").stdout)
    assert [model["engine"] for model in status["models"]] == [engine]
    assert np.load(models / "y.npy").tolist() == [[2, 4, 6]]


def test_the_rocm_image(models):
    image = containers.build("rocm", ROCM_BASE=containers.base("sid"), MIGRAPHX="libmigraphx-c3")
    assert_serves(image, models, "migraphx-ref")


def test_the_image_with_python_serves_a_model_py(models):
    image = containers.build("with-python", PACKAGES="six")
    (models / "repository/twice/1").mkdir(parents=True)
    (models / "repository/twice/1/model.py").write_text(MODEL_PY)
    (models / "repository/twice/config.pbtxt").write_text(
        """backend: "python"
        input { name: "x" data_type: TYPE_FP32 dims: [1, 3] }
        output { name: "y" data_type: TYPE_FP32 dims: [1, 3] }"""
    )
    volume = f"--volume={models}:/models"
    with started(*CONFINED, volume, image, "serve", "/models/repository") as daemon:
        containers.wait_until_ready(daemon)
        assert docker("exec", daemon, "id", "--user").stdout == "65532\n"
        infer = "pillion", "infer", "twice", "/models/x.npy", "--output=/models/y.npy"
        docker("exec", daemon, *infer)
    assert np.load(models / "y.npy").tolist() == [[2, 4, 6]]


def test_the_cpu_image_builds_from_the_git_url(models, tmp_path):
    toolchain, name = Path(run("rustc", "--print=sysroot").stdout.strip()), "pillion-test-rust"
    recipe = f"FROM {containers.base('bookworm')}\nCOPY . /opt/rust\nENV PATH=/opt/rust/bin:$PATH"
    docker("build", f"--tag={name}", "--file=-", toolchain, input=recipe, timeout=BUILD_PATIENCE)
    # As Docker does with a URL, of which it takes no file:// one.
    run("git", "clone", f"file://{containers.ROOT}", tmp_path / "clone")
    flags = f"--build-arg=BUILDER={name}", f"--build-arg=BASE={containers.base('bookworm')}"
    image = "pillion-test-from-git"
    docker("build", f"--tag={image}", *flags, tmp_path / "clone", timeout=BUILD_PATIENCE)
    assert_serves(image, models, "onnxruntime")
