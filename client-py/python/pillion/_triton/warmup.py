"""The requests of a config's `model_warmup`."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from .. import Error, _dtypes
from .datatypes import NAMES, Array, deserialize_bytes_tensor
from .instance import Instance
from .mailbox import Mailbox
from .process import Refusal
from .request import NO_PARAMETERS
from .signature import Port, Signature

_LARGEST_SAMPLE = 1 << 30


def warm_up(
    instance: Instance, signature: Signature, config: Mapping[str, Any], folder: str
) -> None:
    for sample in config.get("model_warmup", []):
        try:
            _run(instance, signature, sample, folder)
        except (Error, OSError, ValueError) as error:
            raise Refusal(f"model_warmup {sample.get('name', '')!r}: {error}") from None


def _run(instance: Instance, signature: Signature, sample: Mapping[str, Any], folder: str) -> None:
    """As in Triton, a batch is so many requests of one row, and their outputs are not looked at."""
    size, described = sample.get("batch_size", 0), sample.get("inputs", {})
    if size == 0:
        return
    if size > max(1, signature.max_rows):
        raise ValueError(f"its batch_size of {size} is above the model's {signature.max_rows or 1}")
    ports = {n: it for n, it in signature.inputs.items() if n in described or not it.is_optional}
    if set(described) != set(ports):
        raise ValueError(f"expected the inputs {list(signature.inputs)}, got {list(described)}")
    batch_axis = [1] if signature.max_rows else []
    inputs = {}
    for name, port in ports.items():
        try:
            shape = batch_axis + described[name].get("dims", [])
            _check(port, described[name], shape, size)
            inputs[name] = _values(port.dtype, shape, described[name], folder)
        except ValueError as error:
            raise ValueError(f"input {name!r}: {error}") from None
    for _ in range(max(1, sample.get("count", 1))):
        copies = ({name: array.copy() for name, array in inputs.items()} for _ in range(size))
        requests = [(signature.to_model(copy), NO_PARAMETERS, Mailbox()) for copy in copies]
        instance.execute(requests, lambda *_: None)
        for _, _, mailbox in requests:
            list(mailbox)


def _check(port: Port, described: Mapping[str, Any], shape: list[int], copies: int) -> None:
    dtype = NAMES.get(described.get("data_type", ""))
    fits = all(own >= 0 and declared in (-1, own) for own, declared in zip(shape, port.shape))
    if dtype != port.dtype or len(shape) != len(port.shape) or not fits:
        raise ValueError(f"expected {port.dtype} {port.shape}, got {dtype} {shape}")
    if copies * math.prod(shape) > _LARGEST_SAMPLE:
        raise ValueError(f"{copies} of {shape} are above the limit of {_LARGEST_SAMPLE} elements")


def _values(dtype: str, shape: list[int], described: Mapping[str, Any], folder: str) -> Array:
    count, file = math.prod(shape), described.get("input_data_file")
    path = file and os.path.join(folder, "warmup", file)
    if dtype == "bytes":
        # Random strings are empty in Triton too.
        values = (
            deserialize_bytes_tensor(np.fromfile(path, np.uint8))
            if path
            else np.full(count, b"", object)
        )
    elif path:
        values = np.fromfile(path, _dtypes.to_numpy(dtype), count)
    elif described.get("random_data"):
        values = _random(_dtypes.to_numpy(dtype), count)
    else:
        values = np.zeros(count, _dtypes.to_numpy(dtype))
    if len(values) < count:
        raise ValueError(f"expected {count} elements in {path}, got {len(values)}")
    return values[:count].reshape(shape)


def _random(dtype: np.dtype[Any], count: int) -> Array:
    """Any bits, as in Triton, but for those that no bool has."""
    values = 2 if dtype.kind == "b" else 256
    return np.random.default_rng().integers(0, values, count * dtype.itemsize, np.uint8).view(dtype)
