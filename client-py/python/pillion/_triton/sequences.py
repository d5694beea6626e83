"""`sequence_batching`: the inputs that the daemon adds, and each sequence's place in a batch."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from .. import _dtypes
from .datatypes import NAMES
from .tensor import Tensor

Config = Mapping[str, Any]

# Among a request's parameters, where the daemon puts it.
_SLOT = "triton_slot"
_FLAG_TYPES = {"int32": "TYPE_INT32", "fp32": "TYPE_FP32", "bool": "TYPE_BOOL"}


class Sequences:
    def __init__(self, written: Config, max_rows: int) -> None:
        self.inputs: list[Config] = []
        self.outputs: list[Config] = []
        self._when_idle: dict[str, object] = {}
        for entry in written.get("control_input", []):
            [control] = entry["control"]
            data_type = control.get("data_type")
            for kind, its_type in _FLAG_TYPES.items():
                if values := control.get(f"{kind}_false_true"):
                    data_type, self._when_idle[entry["name"]] = its_type, values[0]
            self.inputs.append({"name": entry["name"], "data_type": data_type, "dims": [1]})
        for state in written.get("state", []):
            self.inputs.append({**state, "name": state["input_name"]})
            self.outputs.append({**state, "name": state["output_name"]})
        self.keeps_slots = "oldest" not in written
        strategy = written.get("oldest", written.get("direct", {}))
        share = strategy.get("minimum_slot_utilization", 0) if self.keeps_slots else 1
        self.wait_us: int = strategy.get("max_queue_delay_microseconds", 0) if share > 0 else 0
        preferred = strategy.get("preferred_batch_size") or [math.ceil(min(share, 1) * max_rows)]
        # A batch that waits leaves once it has so many.
        self.full_batch: int = min(max(preferred), max_rows) if self.wait_us else max_rows

    def slot_of(self, parameters: str) -> int | None:
        """Its index in the list that `execute` gets, if it must have one."""
        return json.loads(parameters).get(_SLOT) if self.keeps_slots else None

    def idle_input(self, like: Tensor) -> Tensor:
        """For a slot that has no request in this batch."""
        dtype = list(NAMES.values())[like.triton_dtype() - 1]
        value = self._when_idle.get(like.name(), b"" if dtype == "bytes" else 0)
        kind = object if dtype == "bytes" else _dtypes.to_numpy(dtype)
        return Tensor(like.name(), np.full(like.shape(), value, kind))
