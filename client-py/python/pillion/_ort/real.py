"""This Python's own onnxruntime, which is imported only when it is needed."""

from __future__ import annotations

import importlib
from typing import Any


def session_class() -> Any:
    """`None` if it is not installed."""
    try:
        module = importlib.import_module("onnxruntime.capi.onnxruntime_inference_collection")
    except ImportError:
        return None
    # `pillion run` has replaced it, or stands in for the whole package.
    kind = getattr(module.InferenceSession, "_real_class", module.InferenceSession)
    return None if kind.__module__ == "pillion" else kind


def providers() -> list[str] | None:
    """Those that it can use. It passes over any other, with its options."""
    try:
        return list(importlib.import_module("onnxruntime").get_available_providers())
    except ImportError:
        return None
