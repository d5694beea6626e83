from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class _Figures:
    batch_size: int
    """Rows in its batch, from all clients."""
    batch_reason: str
    """Why the batch left the queue, such as "full" or "idle"."""
    bytes_copied: int
    """Tensor bytes that this library and the daemon copied."""
    queue_us: float
    """Microseconds from its arrival until an engine took it."""
    compute_us: float
    """Microseconds that the engine spent on its batches."""
    fallback: str | None
    """Either "bucket" or "cpu", if that stood in for a program that was not compiled yet."""
    device: int | None
    """The GPU that ran it, by its number in `pillion status`."""
    replay: str | None
    """On a GPU, "replayed" if it ran as a captured graph, or else why not, such as "pending"."""


@dataclass(frozen=True)
class StepStats(_Figures):
    """What one step of a pipeline did. Times and bytes are sums, and the batch is the largest."""

    runs: int
    """0 if it was skipped, and more than 1 if it ran for each part of a stream."""


@dataclass(frozen=True)
class Stats(_Figures):
    """How one request was served."""

    steps: Mapping[str, StepStats] = field(default_factory=dict, hash=False)
    """By name, if the model is a pipeline."""


class Result(dict[str, Any]):
    """A model's outputs by name. Each stays valid for as long as anything refers to it."""

    __slots__ = ("_stats",)
    _stats: tuple[Any, ...]

    @property
    def stats(self) -> Stats:
        """How the request was served."""
        *figures, steps = self._stats
        figures.append({name: StepStats(*step) for name, step in steps or ()})
        return Stats(*figures)
