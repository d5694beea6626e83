"""Lets a trained model travel without its large weights, and gives it seeded ones on arrival.

The graph stays as it was, and each seeded weight has the spread of the trained one.
"""

from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

MOST_KEPT_BYTES = 8 << 10


def strip(trained: Path, stripped: Path) -> None:
    model = onnx.load(trained)
    for weight in model.graph.initializer:
        if weight.data_type == onnx.TensorProto.FLOAT and len(weight.raw_data) > MOST_KEPT_BYTES:
            weight.doc_string = str(numpy_helper.to_array(weight).std())
            weight.ClearField("raw_data")
    onnx.save(model, stripped)


def seed(stripped: Path, seeded: Path) -> None:
    model, random = onnx.load(stripped), np.random.default_rng(0)
    for weight in model.graph.initializer:
        if weight.doc_string and not weight.raw_data:
            values = random.normal(0, float(weight.doc_string), tuple(weight.dims))
            weight.raw_data = values.astype("<f4").tobytes()
    onnx.save(model, seeded)
