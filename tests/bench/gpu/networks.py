"""MobileNetV2 and ResNet-50 with seeded weights, which take as long as trained ones.

The graphs are as PyTorch exports them, with each batch normalisation folded into its convolution.
"""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Network:
    """Each method adds nodes, and gives the name of what they compute."""

    def __init__(self) -> None:
        self.random = np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []
        self.channels = {"pixels": 3}

    def constant(self, values: Any) -> str:
        name = f"weight_{len(self.weights)}"
        self.weights.append(numpy_helper.from_array(np.asarray(values, np.float32), name))
        return name

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        output = f"{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        self.channels[output] = self.channels[inputs[0]]
        return output

    def weigh(self, shape: tuple[int, ...], gain: float) -> tuple[str, str]:
        """A weight that scales a signal's variance by `gain`, and a bias."""
        weight = self.random.normal(0, np.sqrt(gain / np.prod(shape[1:])), shape)
        return self.constant(weight), self.constant(self.random.normal(0, 0.01, shape[0]))

    def convolve(
        self, x: str, channels: int, size: int, stride: int = 1, group: int = 1, gain: float = 2
    ) -> str:
        weights = self.weigh((channels, self.channels[x] // group, size, size), gain)
        window = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [size // 2] * 4}
        y = self.node("Conv", x, *weights, group=group, **window)
        self.channels[y] = channels
        return y

    def relu(self, x: str) -> str:
        return self.node("Relu", x)

    def relu6(self, x: str) -> str:
        return self.node("Clip", x, self.constant(0), self.constant(6))

    def classify(self, x: str, name: str) -> onnx.ModelProto:
        x = self.node("Flatten", self.node("GlobalAveragePool", x))
        weights = self.weigh((1000, self.channels[x]), 1)
        self.nodes.append(helper.make_node("Gemm", [x, *weights], ["logits"], transB=1))
        graph = helper.make_graph(
            self.nodes,
            name,
            [helper.make_tensor_value_info("pixels", onnx.TensorProto.FLOAT, ["N", 3, 224, 224])],
            [helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, ["N", 1000])],
            self.weights,
        )
        return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def mobilenet_v2() -> onnx.ModelProto:
    net = Network()
    x = net.relu6(net.convolve("pixels", 32, 3, 2))
    stages = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2)]
    stages += [(6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)]
    for expansion, channels, blocks, first_stride in stages:
        for block in range(blocks):
            wide = net.channels[x] * expansion
            y = net.relu6(net.convolve(x, wide, 1)) if expansion > 1 else x
            y = net.relu6(net.convolve(y, wide, 3, 1 if block else first_stride, group=wide))
            y = net.convolve(y, channels, 1, gain=0.1 if block else 1)
            x = net.node("Add", x, y) if block else y
    return net.classify(net.relu6(net.convolve(x, 1280, 1)), "mobilenet_v2")


def resnet_50() -> onnx.ModelProto:
    net = Network()
    x = net.relu(net.convolve("pixels", 64, 7, 2))
    x = net.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for narrow, blocks, first_stride in [(64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)]:
        for block in range(blocks):
            y = net.relu(net.convolve(x, narrow, 1))
            y = net.relu(net.convolve(y, narrow, 3, 1 if block else first_stride))
            y = net.convolve(y, 4 * narrow, 1, gain=0.1)
            shortcut = x if block else net.convolve(x, 4 * narrow, 1, first_stride)
            x = net.relu(net.node("Add", y, shortcut))
    return net.classify(x, "resnet_50")
