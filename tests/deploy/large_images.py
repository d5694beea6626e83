"""The builder's stage, and the ROCm target on Debian's MIGraphX as far as its `ref` target.

Only `make test-images` runs these.
"""

import json
from pathlib import Path

import containers
import numpy as np
import pytest
from containers import BUILD_PATIENCE, CONFINED, docker, run, started

pytestmark = pytest.mark.usefixtures("has_docker")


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


def test_the_cpu_image_builds_from_source(models):
    toolchain, name = Path(run("rustc", "--print=sysroot").stdout.strip()), "pillion-test-rust"
    recipe = f"FROM {containers.base('bookworm')}\nCOPY . /opt/rust\nENV PATH=/opt/rust/bin:$PATH"
    docker("build", f"--tag={name}", "--file=-", toolchain, input=recipe, timeout=BUILD_PATIENCE)
    assert_serves(containers.build("cpu", BUILDER=name, DIST="source"), models, "onnxruntime")
