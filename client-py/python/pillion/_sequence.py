from __future__ import annotations

from typing import TYPE_CHECKING

from . import _native
from ._caller import Caller

if TYPE_CHECKING:
    from ._model import Model


class Sequence(Caller):
    """One stream through a model with state, from `Model.sequence`. The daemon keeps the state.

    Requests run in the order sent, one at a time. They give no state as an input, and get every
    output but the state; name one of those in `outputs` to get a copy.

    A request that fails, times out or is cancelled leaves the state as it was. If the state is
    lost, as after a restart of the daemon, every further request raises `NotFound`.
    """

    model: Model
    """The model that it started on."""

    def __init__(self, model: Model, native: _native.Model) -> None:
        super().__init__(model._client, native)
        self.model = model

    def close(self) -> None:
        """Frees the state once the requests that have been sent are answered. `with` calls it."""
        self._native.close_sequence()

    def __enter__(self) -> Sequence:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Sequence({self.model.name!r})"
