"""Writes the models of `make bench-gpu`, each with sample rows and the CPU's answers to them.

Usage: write_models.py FOLDER MINILM
       write_models.py FOLDER --tiny     models of a few nodes, for the smoke test

A model's folder has model.onnx, a NAME.bin with the rows of each tensor, and samples.json, which
lists the inputs and then the output.
"""

import json
import sys
from pathlib import Path
from typing import Any

import networks
import numpy as np
import onnx
import onnxruntime

ROWS = 16
TOKENS = 32
# How far an answer may be from the CPU's, as a part of that row's largest value. TF32 needs it.
TOLERANCE = 0.02
HEADER = '<ir_version: 8, opset_import: ["": 17]> tiny '
TINY_TEXT = """(int64[N,L] input_ids, int64[N,L] attention_mask, int64[N,L] token_type_ids)
    => (float[N,L] states) {
    marks = Add(attention_mask, token_type_ids)
    sum = Add(input_ids, marks)
    states = Cast<to=1>(sum)
}"""
TINY_VISION = "(float[N,3,4,4] pixels) => (float[N,3,4,4] y) { y = Add(pixels, pixels) }"

Arrays = dict[str, np.ndarray[Any, Any]]


def sentences() -> Arrays:
    ids = np.random.default_rng(0).integers(1000, 30000, (ROWS, TOKENS))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}


def pictures(size: int) -> Arrays:
    """Noise, in a colour for each, since a classifier averages the noise away."""
    random = np.random.default_rng(0)
    pixels = random.normal(0, 0.3, (ROWS, 3, size, size)) + random.normal(0, 1, (ROWS, 3, 1, 1))
    return {"pixels": pixels.astype(np.float32)}


def write(folder: Path, model: onnx.ModelProto, inputs: Arrays) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(model, folder / "model.onnx")
    on_cpu = onnxruntime.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])
    (output,) = on_cpu.run(None, inputs)
    rows = output.reshape(ROWS, -1)
    for at, row in enumerate(rows):
        nearest = np.abs(np.delete(rows, at, 0) - row).max(axis=1).min()
        if not nearest > 2 * TOLERANCE * np.abs(row).max():
            sys.exit(f"{folder.name}: another row's answer could pass for that of row {at}")
    tensors = []
    for port in (*on_cpu.get_inputs(), *on_cpu.get_outputs()):
        array = inputs.get(port.name, output)
        array.tofile(folder / f"{port.name}.bin")
        layout = {"dtype": array.dtype.name, "row": array.shape[1:], "axes": port.shape}
        tensors.append({"name": port.name, **layout})
    (folder / "samples.json").write_text(json.dumps({"tolerance": TOLERANCE, "tensors": tensors}))


def main(folder: Path, minilm: str) -> None:
    if minilm == "--tiny":
        write(folder / "minilm", onnx.parser.parse_model(HEADER + TINY_TEXT), sentences())
        write(folder / "mobilenet", onnx.parser.parse_model(HEADER + TINY_VISION), pictures(4))
        return
    write(folder / "minilm", onnx.load(minilm), sentences())
    write(folder / "mobilenet", networks.mobilenet_v2(), pictures(224))
    write(folder / "resnet", networks.resnet_50(), pictures(224))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
