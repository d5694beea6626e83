from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Stats:
    """How one request was served."""

    batch_size: int
    """Rows in its batch, from all clients."""
    batch_reason: str
    """Why the batch left the queue, such as "full" or "idle"."""
    bytes_copied: int
    """Tensor bytes that this library and the daemon copied."""
    queue_us: float
    compute_us: float
    fallback: str | None
    """Either "bucket" or "cpu", if that stood in for a program that was not compiled yet."""
    device: int | None
    """The GPU that ran it, by its number in `pillion status`."""


class Result(dict[str, Any]):
    """A model's outputs by name. Each stays valid for as long as anything refers to it."""

    __slots__ = ("_stats",)
    _stats: tuple[Any, ...]

    @property
    def stats(self) -> Stats:
        """How the request was served."""
        return Stats(*self._stats)
