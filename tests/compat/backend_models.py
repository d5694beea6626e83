"""What test_backend.py needs from `.venv`, which has ONNX, ONNX Runtime and pillion's client.

`make FOLDER` writes models and ONNX Runtime's answer for MiniLM. `provide` offers one that streams.
"""

import itertools
import sys
from pathlib import Path

import numpy as np

MINILM = Path(__file__).resolve().parents[2] / ".cache/fixtures/minilm.onnx"
GRAPHS = {
    "nonbatching": "(int32[4] IN0) => (int32[4] OUT0) { OUT0 = Identity(IN0) }",
    "batching": "(int32[N,4] IN0) => (int32[N,4] OUT0) { OUT0 = Identity(IN0) }",
    "scalar": "(float x) => (float y) { y = Neg(x) }",
}


def make(folder):
    import onnx
    import onnxruntime

    for name, graph in GRAPHS.items():
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> graph {graph}')
        onnx.save(model, f"{folder}/{name}.onnx")
    ids = np.array([[101, 7592, 2088, 102]])
    feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    (states,) = onnxruntime.InferenceSession(MINILM).run(["last_hidden_state"], feeds)
    np.savez(f"{folder}/minilm.npz", last_hidden_state=states, **feeds)


def provide():
    import pillion

    client, one = pillion.connect(), ("int64", (1,))

    @client.provide("count", inputs={"to": one}, outputs={"number": one})
    def count(to):
        for number in itertools.count() if to[0] == -1 else range(abs(to[0])):
            yield {"number": np.array([number])}
        if to[0] < 0:
            raise ValueError("cannot count backwards")

    client.run_providers()


if __name__ == "__main__":
    {"make": make, "provide": provide}[sys.argv[1]](*sys.argv[2:])
