"""A model's own metrics. It can read them back, but they are not exported."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence

from . import log
from .errors import TritonModelException


class Metric:
    def __init__(self, kind: str) -> None:
        self._kind, self._value, self._lock = kind, 0.0, threading.Lock()

    def increment(self, value: float) -> None:
        self._check("increment", MetricFamily.COUNTER, MetricFamily.GAUGE)
        with self._lock:
            self._value += value

    def set(self, value: float) -> None:
        self._check("set", MetricFamily.GAUGE)
        self._value = float(value)

    def observe(self, value: float) -> None:
        self._check("observe", MetricFamily.HISTOGRAM)

    def value(self) -> float:
        self._check("value", MetricFamily.COUNTER, MetricFamily.GAUGE)
        return self._value

    def _check(self, method: str, *kinds: str) -> None:
        if self._kind not in kinds:
            raise TritonModelException(f"a {self._kind} has no `{method}`")


class MetricFamily:
    COUNTER, GAUGE, HISTOGRAM = "counter", "gauge", "histogram"

    def __init__(self, name: str, description: str, kind: str) -> None:
        log.warn_once("pillion does not export a model.py's own metrics")
        self._kind = kind
        self._metrics: dict[frozenset[tuple[str, str]], Metric] = {}

    def Metric(
        self, labels: Mapping[str, str] | None = None, buckets: Sequence[float] | None = None
    ) -> Metric:
        return self._metrics.setdefault(frozenset((labels or {}).items()), Metric(self._kind))
