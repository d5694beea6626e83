"""Tells `pillion run`'s summary where each model runs."""

from __future__ import annotations

import contextlib
import json
import os
import socket

_VARIABLE = "PILLION_RUN_SUMMARY"


def record(model: str | bytes | None, reason: str | None = None) -> None:
    """`reason` is given for a copy in process. A summary that nobody collects is no error."""
    if name := os.environ.get(_VARIABLE):
        label = model if isinstance(model, str) else f"a model of {len(model or b'')} bytes"
        line = json.dumps({"model": label, "reason": reason}, ensure_ascii=False) + "\n"
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as collector:
            collector.connect("\0" + name)
            collector.sendall(line.encode(errors="replace"), socket.MSG_NOSIGNAL)
