"""A program that knows nothing of pillion."""

import sys

import numpy as np
import onnxruntime

session, number = onnxruntime.InferenceSession(sys.argv[1]), float(sys.argv[2])
(y,) = session.run(None, {"x": np.array([[number, number + 1]], np.float32)})
print(f"{y[0, 0]:g} {y[0, 1]:g}", flush=True)
sys.stdin.read()
