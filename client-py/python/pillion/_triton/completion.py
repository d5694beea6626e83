"""`auto_complete_config`: what it is given, and what is kept of what it returns."""

from __future__ import annotations

import json
import operator
from collections.abc import Mapping
from typing import Any

from .datatypes import NAMES
from .process import Refusal

Config = dict[str, Any]

_SCHEDULERS = ("dynamic_batching", "sequence_batching")
# Triton too ignores a change to any other field.
KEPT = ("max_batch_size", "input", "output", "model_transaction_policy", *_SCHEDULERS)
_REQUIRED = {"name", "data_type", "dims"}
_SHARED_DEFAULTS = {"is_shape_tensor": False, "is_non_linear_format_io": False}
_DEFAULTS: dict[str, Config] = {
    "input": {"format": "FORMAT_NONE", "allow_ragged_batch": False, "optional": False},
    "output": {"label_filename": ""},
    "dynamic_batching": {
        "preferred_batch_size": [],
        "max_queue_delay_microseconds": 0,
        "preserve_ordering": False,
        "priority_levels": 0,
        "default_priority_level": 0,
        "priority_queue_policy": {},
    },
    "model_transaction_policy": {"decoupled": False},
}


class ModelConfig:
    """It can add to what config.pbtxt says, but not contradict it."""

    def __init__(self, model_config: str) -> None:
        self._model_config: Config = json.loads(model_config)

    def as_dict(self) -> Config:
        return self._model_config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        stated = self._model_config.get("max_batch_size", 0)
        if max_batch_size < stated:
            raise ValueError(f"the config's max_batch_size is {stated}, above {max_batch_size}")
        self._model_config["max_batch_size"] = max_batch_size

    def set_dynamic_batching(self) -> None:
        if "sequence_batching" in self._model_config:
            raise ValueError("the config has sequence_batching, and so no dynamic_batching")
        self._model_config.setdefault("dynamic_batching", {})

    def add_input(self, input: Mapping[str, Any]) -> None:
        self._add("input", input, _REQUIRED | {"optional"})

    def add_output(self, output: Mapping[str, Any]) -> None:
        self._add("output", output, _REQUIRED)

    def set_model_transaction_policy(self, transaction_policy_dict: Mapping[str, bool]) -> None:
        policy = self._model_config.setdefault("model_transaction_policy", {})
        for key, value in transaction_policy_dict.items():
            if key != "decoupled":
                raise ValueError(f"a transaction policy has only 'decoupled', got {key!r}")
            if policy.setdefault(key, value) != value:
                raise ValueError(f"the config says that decoupled is {policy[key]}, got {value}")

    def _add(self, role: str, entry: Mapping[str, Any], allowed: set[str]) -> None:
        if not _REQUIRED <= set(entry) <= allowed:
            raise ValueError(f"expected an {role} with the keys {sorted(allowed)}, got {entry}")
        entry = {**entry, "dims": list(entry["dims"])}
        entries = self._model_config.setdefault(role, [])
        stated = next((other for other in entries if other["name"] == entry["name"]), None)
        if stated is None:
            entries.append(entry)
            return
        for key, value in entry.items():
            if stated.get(key, value) not in ("TYPE_INVALID", [], value):
                raise ValueError(
                    f"{role} {entry['name']!r}: the config's {key} is {stated[key]}, got {value}"
                )
        stated.update(entry)


def complete(model_class: Any, config: Config) -> Config:
    if hasattr(model_class, "auto_complete_config"):
        returned = model_class.auto_complete_config(ModelConfig(json.dumps(config)))
        if not isinstance(returned, ModelConfig):
            got = type(returned).__name__
            raise Refusal(f"auto_complete_config must return the ModelConfig, got {got}")
        # NumPy's integers become plain ones.
        changed = json.loads(json.dumps(returned.as_dict(), default=operator.index))
        config = {**config, **{key: changed[key] for key in KEPT if key in changed}}
    if all(key in config for key in _SCHEDULERS):
        raise Refusal("a config has either dynamic_batching or sequence_batching")
    rows = config.get("max_batch_size", 0)
    if type(rows) is not int or not 0 <= rows < 2**31:
        raise Refusal(f"expected a max_batch_size of 0 or more, got {rows!r}")
    for key, defaults in _DEFAULTS.items():
        if key in ("input", "output"):
            config[key] = [{**_SHARED_DEFAULTS, **defaults, **it} for it in config.get(key, [])]
            _check_tensors(key, config[key])
        elif key in config:
            config[key] = {**defaults, **config[key]}
    if rows and "dynamic_batching" in config:
        batching = config["dynamic_batching"]
        batching["preferred_batch_size"] = batching["preferred_batch_size"] or [rows]
    return config


def _check_tensors(role: str, entries: list[Config]) -> None:
    names = set()
    for entry in entries:
        name = entry.get("name")
        if not isinstance(name, str) or not name or name in names:
            raise Refusal(f"each {role} needs a name of its own, got {name!r}")
        names.add(name)
        if fault := _fault_of(entry):
            raise Refusal(f"{role} {name!r}: {fault}")


def _fault_of(entry: Config) -> str | None:
    data_type, dims = entry.get("data_type"), entry.get("dims")
    if not isinstance(data_type, str) or data_type not in NAMES:
        return f"expected a data_type such as TYPE_FP32, got {data_type!r}"
    if not isinstance(dims, list) or not all(type(it) is int and it >= -1 for it in dims):
        return f"expected dims such as [-1, 3], got {dims!r}"
    if entry.get("allow_ragged_batch"):
        return "pillion has no ragged batches; without allow_ragged_batch, equal shapes share one"
    return None
