"""A config's inputs and outputs, as callers see them and as the model does."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from .. import DeviceTensor, InvalidRequest, ModelError, _convert, _dtypes
from .arrays import Data, on_host, reshaped
from .datatypes import NAMES, Array, is_text, to_strings
from .mailbox import Outputs
from .sequences import Sequences
from .tensor import Tensor, data_of, tensor_of

# The axes after the rows of what the daemon sends for an optional input that was left out.
_ABSENT = (0,) * 8


class Port:
    def __init__(self, entry: Mapping[str, Any], batch_axis: list[int]) -> None:
        self.name: str = entry["name"]
        self.dtype = NAMES[entry["data_type"]]
        self.shape: list[int] = batch_axis + entry["dims"]
        self.is_optional: bool = entry.get("optional", False)
        self.inner_shape: list[int] | None = None
        """What the model sees, if the config has a `reshape`."""
        if "reshape" in entry:
            self.inner_shape = batch_axis + entry["reshape"].get("shape", [])

    def to_model(self, data: Data) -> Tensor:
        if self.inner_shape is not None:
            data = reshaped(data, _carry_over(data.shape, self.shape, self.inner_shape))
        return tensor_of(self.name, data)

    def from_model(self, data: Data, stays_on: str | None) -> Data:
        """A copy, since the model may write to its own again, unless it lies on that GPU."""
        stays = isinstance(data, DeviceTensor) and (data.device, data.dtype) == (
            stays_on,
            self.dtype,
        )
        try:
            return self._reshaped(data if stays else self._converted(on_host(data)))
        except ValueError as error:
            raise ModelError(f"output {self.name!r}: {error}") from None

    def _converted(self, array: Array) -> Array:
        if is_text(array.dtype) != (self.dtype == "bytes"):
            raise ValueError(f"the config says {self.dtype}, but the model gave {array.dtype}")
        if self.dtype == "bytes":
            return to_strings(array)
        given = _dtypes.from_numpy(array.dtype)
        if given == self.dtype:
            return array.view(_dtypes.to_numpy(given)).copy()
        if given == "bfloat16":
            array, _ = _convert.to_array(array.view("V2"), "float32")
        # Triton would send the other type. Here callers rely on the config's.
        return _convert.from_numbers(array, self.dtype)

    def _reshaped(self, data: Data) -> Data:
        if self.inner_shape is None:
            return data
        shape = _carry_over(data.shape, self.inner_shape, self.shape)
        if -1 in shape or math.prod(shape) != math.prod(data.shape):
            raise ValueError(f"its `reshape` is from {self.inner_shape}, got {list(data.shape)}")
        return reshaped(data, shape)


class Signature:
    def __init__(self, config: Mapping[str, Any]) -> None:
        self.max_rows: int = config.get("max_batch_size", 0)
        self.is_decoupled = using_decoupled_model_transaction_policy(config)
        batch_axis = [-1] if self.max_rows else []
        inputs, outputs = config.get("input", []), config.get("output", [])
        self.sequences: Sequences | None = None
        if "sequence_batching" in config:
            self.sequences = own = Sequences(config["sequence_batching"], self.max_rows)
            listed = {entry["name"] for entry in outputs}
            inputs = inputs + own.inputs
            outputs = outputs + [entry for entry in own.outputs if entry["name"] not in listed]
        self.inputs, self.outputs = (
            {entry["name"]: Port(entry, batch_axis) for entry in entries}
            for entries in (inputs, outputs)
        )

    def check_rows(self, inputs: Mapping[str, Data]) -> None:
        """A model relies on these, and the daemon knows only that the first axis is free."""
        if not self.max_rows:
            return
        rows = {name: data.shape[0] for name, data in inputs.items()}
        if len(set(rows.values())) > 1:
            raise InvalidRequest(f"expected as many rows in each input, got {rows}")
        if (most := max(rows.values(), default=0)) > self.max_rows:
            raise InvalidRequest(f"its max_batch_size is {self.max_rows}, got {most} rows")

    def to_model(self, inputs: Mapping[str, Data]) -> list[Tensor]:
        given = {name: data for name, data in inputs.items() if data.shape[1:] != _ABSENT}
        return [self.inputs[name].to_model(data) for name, data in given.items()]

    def from_model(self, tensors: list[Tensor], stays_on: str | None = None) -> Outputs:
        """As in Triton, those that the config does not list are left out."""
        outputs: Outputs = {}
        for tensor in tensors:
            name = tensor.name()
            if name in outputs:
                raise ModelError(f"the response has the output {name!r} twice")
            if name in self.outputs:
                outputs[name] = self.outputs[name].from_model(data_of(tensor), stays_on)
        if len(outputs) < len(self.outputs):
            missing = [name for name in self.outputs if name not in outputs]
            raise ModelError(
                f"the response lacks the outputs {missing}; pillion needs each one that the "
                "config lists, though it may be empty"
            )
        return outputs


def using_decoupled_model_transaction_policy(model_config: Mapping[str, Any]) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled"))


def _carry_over(actual: Sequence[int], source: list[int], target: list[int]) -> list[int]:
    """`target`, whose free axes take the lengths of those of `source`, in order."""
    lengths = (length for length, declared in zip(actual, source) if declared == -1)
    return [next(lengths, -1) if declared == -1 else declared for declared in target]
