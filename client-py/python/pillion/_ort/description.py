"""A model in onnxruntime's terms."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from .._caller import TensorSpec
from .._model import Model
from . import rules

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"
_ONNX_TYPES = {"float32": "float", "float64": "double", "bytes": "string", None: "undefined"}
_NO_VERSION = 2**63 - 1


@dataclass(frozen=True)
class NodeArg:
    """One input or output."""

    name: str
    type: str
    """Such as "tensor(float)"."""
    _axes: tuple[int | str | None, ...]

    @property
    def shape(self) -> list[int | str | None]:
        """A free axis is its name, or `None`. The list is the caller's to change."""
        return list(self._axes)

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


@dataclass
class ModelMetadata:
    """What a model's file says about it."""

    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


def onnx_type(dtype: str | None) -> str:
    """Such as "tensor(float)"."""
    return f"tensor({_ONNX_TYPES.get(dtype, dtype)})"


def node_arg(spec: TensorSpec, fixed: Mapping[Any, int]) -> NodeArg:
    """Describes an input or output, with the `fixed` lengths for the free axes of those names."""
    lengths = spec.shape or ()
    axes = zip_longest(lengths, spec.axis_names[: len(lengths)])
    return NodeArg(
        spec.name,
        onnx_type(spec.dtype),
        tuple(fixed.get(name, name) if length < 0 else length for length, name in axes),
    )


def metadata(model: Model) -> ModelMetadata:
    """Describes the model."""
    texts = ("producer_name", "graph_name", "graph_description", "domain", "description")
    return ModelMetadata(
        **{key: model._properties.get(key, "") for key in texts},
        version=int(model._properties.get("version", _NO_VERSION)),
        custom_metadata_map=dict(model.metadata),
    )


def providers(model: Model) -> list[str]:
    """The provider that matches its engine. As in onnxruntime, the CPU's is always last."""
    provider = rules.GPU_ENGINES.get(model.engine)
    return [provider, CPU_PROVIDER] if provider else [CPU_PROVIDER]
