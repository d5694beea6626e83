"""The PyTorch example. It imports little, so that it runs from the pack for a GPU too."""

import os
from pathlib import Path

import cv2
import numpy as np
import pytest
from example_harness import call_at_once, serving
from harness import ROOT

TORCH_PYTHON = Path(os.environ.get("TORCH_PYTHON", ROOT / ".cache/torch/bin/python"))


@pytest.mark.skipif(
    not TORCH_PYTHON.exists(), reason="PyTorch is large; `make test-torch` installs it"
)
def test_a_torch_module_finds_the_edges_that_opencv_finds(daemon):
    random = np.random.default_rng(0)
    shapes = [(1, 48, 64), (3, 48, 64), (2, 31, 17), (1, 480, 640)]
    calls = [random.integers(0, 256, shape, np.uint8) for shape in shapes]
    with serving(daemon, TORCH_PYTHON, "torch_module.py") as line:
        if gpu := os.environ.get("PILLION_TEST_GPU"):
            assert line.endswith(f"{gpu}:0"), "TORCH_PYTHON must have a PyTorch for this GPU"
        results = call_at_once(daemon, "edges", [{"pictures": pictures} for pictures in calls])
    for pictures, result in zip(calls, results, strict=True):
        for picture, edges in zip(pictures, result["edges"], strict=True):
            slopes = cv2.spatialGradient(picture, borderType=cv2.BORDER_REPLICATE)
            np.testing.assert_allclose(edges, np.hypot(*slopes), atol=1e-2)
