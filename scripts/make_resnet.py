"""Writes resnet18.onnx from timm's trained weights, and cat.ppm, a photograph to try it on.

The model takes `pixels`, float32 [N, 3, 224, 224] normalised as for ImageNet, and gives `logits`.
Its metadata has `labels`, one a line.

Usage: make_resnet.py FOLDER
"""

import json
import sys
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import onnx
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper
from PIL import Image
from safetensors.numpy import load_file

WEIGHTS = ("timm/resnet18.a1_in1k", "model.safetensors")
LABELS = ("microsoft/resnet-50", "config.json")
PHOTOGRAPH = ("scikit-image", "skimage/data/chelsea.png")


class ResNet:
    """Each method adds nodes, and gives the name of what they compute."""

    def __init__(self) -> None:
        self.weights = load_file(hf_hub_download(*WEIGHTS))
        self.nodes: list[onnx.NodeProto] = []

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        output = f"{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def convolve(self, x: str, kernel: str, norm: str, stride: int) -> str:
        padding = self.weights[f"{kernel}.weight"].shape[-1] // 2
        x = self.node("Conv", x, f"{kernel}.weight", strides=[stride] * 2, pads=[padding] * 4)
        parts = ["weight", "bias", "running_mean", "running_var"]
        return self.node("BatchNormalization", x, *(f"{norm}.{part}" for part in parts))

    def block(self, x: str, name: str) -> str:
        shrinks = f"{name}.downsample.0.weight" in self.weights
        y = self.convolve(x, f"{name}.conv1", f"{name}.bn1", 2 if shrinks else 1)
        y = self.convolve(self.node("Relu", y), f"{name}.conv2", f"{name}.bn2", 1)
        if shrinks:
            x = self.convolve(x, f"{name}.downsample.0", f"{name}.downsample.1", 2)
        return self.node("Relu", self.node("Add", x, y))

    def graph(self) -> onnx.GraphProto:
        x = self.node("Relu", self.convolve("pixels", "conv1", "bn1", 2))
        x = self.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        for layer in range(1, 5):
            x = self.block(self.block(x, f"layer{layer}.0"), f"layer{layer}.1")
        x = self.node("Flatten", self.node("GlobalAveragePool", x))
        self.nodes.append(
            helper.make_node("Gemm", [x, "fc.weight", "fc.bias"], ["logits"], transB=1)
        )
        used = sorted({name for node in self.nodes for name in node.input} & set(self.weights))
        return helper.make_graph(
            self.nodes,
            "resnet18",
            [helper.make_tensor_value_info("pixels", onnx.TensorProto.FLOAT, ["N", 3, 224, 224])],
            [helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, ["N", 1000])],
            [numpy_helper.from_array(self.weights[name], name) for name in used],
        )


def labels() -> str:
    by_number = json.loads(Path(hf_hub_download(*LABELS)).read_text())["id2label"]
    return "\n".join(by_number[str(number)] for number in range(len(by_number)))


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    opset = helper.make_opsetid("", 17)
    model = helper.make_model(ResNet().graph(), ir_version=8, opset_imports=[opset])
    helper.set_model_props(model, {"labels": labels()})
    onnx.checker.check_model(model, full_check=True)
    onnx.save(model, folder / "resnet18.onnx")
    package, file = PHOTOGRAPH
    Image.open(str(distribution(package).locate_file(file))).convert("RGB").save(folder / "cat.ppm")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
