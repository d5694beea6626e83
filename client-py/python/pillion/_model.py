from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from . import _native
from ._caller import Caller
from ._errors import InvalidRequest
from ._native import Mode
from ._pipeline import add_step
from ._placeholder import Placeholder, Step
from ._request import Request
from ._sequence import Sequence
from ._stream import Stream

if TYPE_CHECKING:
    from ._client import Client


class Model(Caller):
    """A model that the daemon serves, from `Client.model` or `Client.load`.

    Any number of threads may use it at once.
    """

    name: str
    """Its name in the daemon, as `pillion status` shows it."""
    engine: str
    """What runs it, such as "migraphx", "onnxruntime", "provider" or "pipeline"."""
    max_batch: int | None
    """The most rows in one batch. `None` if the model is not batched."""
    notes: tuple[str, ...]
    """Why it is not batched, not padded or not on the GPU."""
    metadata: dict[str, str]
    """What its author stored in the model, such as labels."""
    streams: bool
    """Whether a request gives any number of parts, which `stream` reads."""
    state: dict[str, str]
    """For each input that a `Sequence` keeps, the output that feeds it."""

    def __init__(self, client: Client, native: _native.Model) -> None:
        super().__init__(client, native)
        self.name, self.engine, self.max_batch, notes, properties, metadata = native.info()
        self.notes, self._properties, self.metadata = tuple(notes), dict(properties), dict(metadata)
        self.streams, self.state = native.streams, dict(native.state)
        # A pipeline's. The client loads a model again after a restart only while it is referenced.
        self._members: tuple[Model, ...] = ()

    def sequence(
        self, initial: Mapping[str, Any] | None = None, *, timeout: float | None = None
    ) -> Sequence:
        """Starts one stream, such as a voice, through a model that was loaded with `state`.

        Args:
            initial: first values of the state, by the names of its inputs, in host memory. Any
                that is left out starts as zeros.
            timeout: seconds to wait for the daemon, after which it raises `DeadlineExceeded`.
        """
        if not isinstance(initial, (Mapping, type(None))):
            kind, names = type(initial).__name__, list(self.state)
            raise InvalidRequest(f"expected a dict with any of the state {names}, got {kind}")
        request = Request(self, initial or {}, None, None, None)
        return Sequence(self, request.send(Mode.StartSequence, timeout, 0, None))

    def stream(
        self,
        inputs: Any,
        *,
        prefetch: int = 4,
        outputs: Iterable[str] | None = None,
        timeout: float | None = None,
        priority: int = 0,
        stream: int | None = None,
        device: str | None = None,
    ) -> Stream:
        """Sends a request as `submit` does, and gives its parts. A plain model gives one.

        The model works ahead of the reader by at most `prefetch` parts, from 1 to 1,024.
        `timeout` is for the whole stream.
        """
        request = Request(self, inputs, None, outputs, stream, device)
        native = request.send(Mode.Stream, timeout, priority, None, prefetch)
        return Stream(native, request, self._client._watcher)

    def __call__(
        self, inputs: Mapping[str, Placeholder] | Placeholder | None = None, /, **options: Any
    ) -> Step:
        """Adds a step to the `Pipeline` that the placeholders are from.

        Args:
            inputs: placeholders by name, or just one for a model with one input. Any keyword
                other than those below is an input too.
            step: its name, with no dot. By default it comes from the model's.
            when: a placeholder of one number or bool. If that is 0, the step is skipped.
            unless: likewise, if that is not 0.
            otherwise: for some of its outputs, the placeholder that stands in when it is skipped.
            cache: the size of a response cache for this step, such as "64 MiB".
        """
        return add_step(self, inputs, options)

    def __repr__(self) -> str:
        return f"Model({self.name!r} on {self.engine})"
