"""The ways to send a request, which a model and a sequence share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from . import _native
from ._errors import InvalidRequest
from ._native import Mode
from ._pending import Pending
from ._prepared import Prepared
from ._request import Request
from ._result import Result

if TYPE_CHECKING:
    from ._client import Client

_INFER = Mode.Infer


@dataclass(frozen=True)
class TensorSpec:
    """One input or output of a model."""

    name: str
    """The model's name for it."""
    dtype: str | None
    """Such as "float32", or "bytes" for strings. `None` takes every type."""
    shape: tuple[int, ...] | None
    """-1 marks a free axis. `None` takes every rank."""
    axis_names: tuple[str | None, ...]
    """The model's name for each free axis that has one."""


class Caller:
    """Any number of threads may use it at once."""

    inputs: tuple[TensorSpec, ...]
    """What a request gives."""
    outputs: tuple[TensorSpec, ...]
    """What a request gets unless it names others."""

    def __init__(self, client: Client, native: _native.Model) -> None:
        self._client, self._native, self._call = client, native, native.call
        self.inputs, self.outputs = (
            tuple(_spec(*spec) for spec in specs) for specs in native.specs()
        )

    def infer(
        self,
        inputs: Any,
        *,
        out: Mapping[str, Any] | None = None,
        outputs: Iterable[str] | None = None,
        timeout: float | None = None,
        priority: int = 0,
        latest_only: bool = False,
        stream_key: str = "",
        stream: int | None = None,
        device: str | None = None,
    ) -> Result:
        """Runs the model, and waits for its answer.

        Args:
            inputs: arrays, tensors or nested lists by name, or just one for a model with
                one input. Those from `Client.empty` or `Client.register`, earlier outputs, and
                tensors on a GPU are read where they lie. Any other costs a copy.
            out: arrays or tensors by name, of the exact type and shape, for outputs to land in. In
                place of one, a device's name is `device` for that output alone.
            outputs: the names of the outputs wanted. By default, all.
            timeout: seconds, after which it raises `DeadlineExceeded`.
            priority: among the requests that wait for a device, whatever their model, higher goes
                first. The daemon's configuration may cap it.
            latest_only: take the place of this client's `latest_only` request to this model with
                the same `stream_key`, if that is still queued. It then raises `Cancelled`.
            stream_key: tells apart the sources of `latest_only` requests, such as cameras.
            stream: the handle of the HIP or CUDA stream whose work must end before tensors on a
                GPU are used. By default, the default stream.
            device: a GPU such as "cuda:0", on which outputs with no place stay, as `DeviceTensor`s.
        """
        key = _latest_of(latest_only, stream_key) if latest_only or stream_key else None
        result: Result | None = None
        if stream is None and device is None:
            result = self._call(_INFER, inputs, outputs, out, timeout, priority, key)
        if result is None:
            request = Request(self, inputs, out, outputs, stream, device)
            result = request.finish(request.send(_INFER, timeout, priority, key))
        return result

    def submit(
        self,
        inputs: Any,
        *,
        out: Mapping[str, Any] | None = None,
        outputs: Iterable[str] | None = None,
        timeout: float | None = None,
        priority: int = 0,
        latest_only: bool = False,
        stream_key: str = "",
        stream: int | None = None,
        device: str | None = None,
    ) -> Pending:
        """Sends a request as `infer` does, and does not wait.

        Until it is done, leave alone its places and the inputs that are read where they lie.
        """
        key = _latest_of(latest_only, stream_key)
        if stream is None and device is None:
            native = self._call(Mode.Submit, inputs, outputs, out, timeout, priority, key)
            if native is not None:
                return Pending(native, None, self._client._watcher)
        request = Request(self, inputs, out, outputs, stream, device)
        native = request.send(Mode.Submit, timeout, priority, key)
        return Pending(native, request, self._client._watcher)

    async def infer_async(
        self,
        inputs: Any,
        *,
        out: Mapping[str, Any] | None = None,
        outputs: Iterable[str] | None = None,
        timeout: float | None = None,
        priority: int = 0,
        latest_only: bool = False,
        stream_key: str = "",
        stream: int | None = None,
        device: str | None = None,
    ) -> Result:
        """`infer` for asyncio. Cancelling the task cancels the request."""
        return await self.submit(
            inputs,
            out=out,
            outputs=outputs,
            timeout=timeout,
            priority=priority,
            latest_only=latest_only,
            stream_key=stream_key,
            stream=stream,
            device=device,
        )

    def prepare(
        self,
        inputs: Any,
        *,
        out: Mapping[str, Any] | None = None,
        outputs: Iterable[str] | None = None,
        timeout: float | None = None,
        priority: int = 0,
        latest_only: bool = False,
        stream_key: str = "",
        stream: int | None = None,
    ) -> Prepared:
        """Binds the arguments of `infer`, less `device`, for any number of runs at the least cost.

        Inputs and places must be from `Client.empty` or `Client.register`, or lie on a GPU.
        """
        key = _latest_of(latest_only, stream_key)
        request = Request(self, inputs, out, outputs, stream, may_copy=False)
        native = request.send(Mode.Prepare, timeout, priority, key)
        if native is None:
            raise InvalidRequest("a prepared call's arrays must be dense, and of native byte order")
        return Prepared(native, request, self._client._watcher)


def _latest_of(latest_only: bool, stream_key: str) -> str | None:
    if not isinstance(stream_key, str):
        raise InvalidRequest(f"expected a str for `stream_key`, got {type(stream_key).__name__}")
    if stream_key and not latest_only:
        raise InvalidRequest("`stream_key` has no effect alone; pass `latest_only=True` with it")
    return stream_key if latest_only else None


def _spec(
    name: str, dtype: str | None, shape: list[int] | None, axis_names: list[str]
) -> TensorSpec:
    lengths = None if shape is None else tuple(shape)
    return TensorSpec(name, dtype, lengths, tuple(axis or None for axis in axis_names))
