from __future__ import annotations

import json
import operator
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, overload

import numpy as np
from numpy.typing import DTypeLike, NDArray

from . import _dtypes, _native, _settings
from ._device import DeviceTensor, array_at
from ._errors import InvalidRequest
from ._foreign import adopt
from ._model import Model
from ._offer import Offer, Specs
from ._pipeline import Pipeline
from ._providers import Providers
from ._watcher import Watcher

_Function = TypeVar("_Function", bound=Callable[..., Any])


def connect(
    socket: str | os.PathLike[str] | None = None, *, name: str | None = None, timeout: float = 0
) -> Client:
    """Connects to the daemon.

    Args:
        socket: by default `PILLION_SOCKET`, else this user's.
        name: what `pillion status` calls this client. By default, the script's name.
        timeout: seconds to wait for the daemon: for one that has not started yet, and for its
            successor each time that it is found to be gone.
    """
    return open_client(socket, name, timeout, timeout)


def open_client(
    socket: str | os.PathLike[str] | None,
    name: str | None,
    timeout: float,
    reconnect_timeout: float,
) -> Client:
    """`timeout` is for the first connection, and `reconnect_timeout` for each later one."""
    script = os.path.basename(getattr(sys, "argv", [""])[0]) or "python"
    label = (name or script).encode(errors="replace").decode()
    return Client(_native.Client(socket, label, timeout, reconnect_timeout))


class Client:
    """A connection to the daemon, from `connect`. Any number of threads may use it at once.

    If the daemon goes, requests in flight raise `Unavailable`, and the next call reconnects.
    In a child of `fork` it raises `Unavailable`, so connect again there.
    """

    def __init__(self, native: _native.Client) -> None:
        self._native, self._watcher = native, Watcher(native)
        self._providers = Providers()

    def model(self, name: str) -> Model:
        """Finds a model by name, and waits while it is loading."""
        return Model(self, self._native.model(name, False))

    def load(
        self,
        model: str | os.PathLike[str] | bytes | Pipeline,
        *,
        name: str | None = None,
        **settings: Any,
    ) -> Model:
        """Sends a model file, an ONNX file's bytes or a pipeline, and waits until it is ready.

        Without a name, it is shared with all who load the same bytes with the same settings, and
        no other model ever answers for it. With one, it replaces any other of that name.
        A pipeline's name is its own by default.

        The settings are those of `pillion.toml`, such as
        `max_batch=8`, `max_wait="2ms"` or `pad={"axis": 1, "buckets": [32, 64]}`.
        For several axes, `pad` is a list of such dictionaries. `state={"h": "h_next"}` makes
        input `h` state of a `Sequence`, which output `h_next` feeds.
        """
        if isinstance(model, Pipeline):
            definition = model._definition("steps", settings)
            served = Model(self, self._native.load_pipeline(name or model.name, definition))
            served._members = tuple(model._models)
            return served
        return self._load_file(model, name, settings, is_session=False)

    def _load_file(
        self,
        model: str | os.PathLike[str] | bytes,
        name: str | None,
        settings: Mapping[str, Any],
        is_session: bool,
    ) -> Model:
        how = name, _settings.encode(settings), is_session
        if isinstance(model, (bytes, bytearray, memoryview)):
            return Model(self, self._native.load("model.onnx", bytes(model), *how))
        return Model(self, self._native.load(model, None, *how))

    def unload(self, name: str) -> None:
        """Removes a model for every client, once the requests that it has accepted are answered."""
        self._native.unload(name)

    def provide(
        self,
        name: str,
        *,
        inputs: Specs,
        outputs: Specs,
        device: str | None = None,
        **settings: Any,
    ) -> Callable[[_Function], _Function]:
        """A decorator that offers a function as a model. Requests wait for `run_providers`.

        The function gets its inputs by keyword, as read-only arrays that it may keep, and
        returns its outputs by name. A generator streams, and gets copies. If it has a parameter
        `out`, then `out(name, shape)` gives an array of zeros that is returned with no copy,
        and `out.request_rows` lists how many rows each request has in the batch.

        Args:
            inputs: a type and a shape by name, such as `{"x": ("float32", (-1, 3))}`. -1 is any
                length, and "bytes" is the type of strings.
            outputs: likewise. A shape of None allows any.
            device: a GPU such as "hip:0", on which inputs and `out` are then `DeviceTensor`s.
            settings: `max_batch`, `max_wait`, `latency_target`, `run_timeout`, `cache`,
                `whole_requests`, `state` and `sequence_timeout`.
        """
        if not isinstance(name, str):
            raise InvalidRequest(f"expected the provider's name, got {type(name).__name__}")

        def offer(function: _Function) -> _Function:
            made = Offer(self._native, name, function, inputs, outputs, device, settings)
            self._providers.add(made)
            return function

        return offer

    def run_providers(self) -> None:
        """Serves each offer on a thread of its own, and blocks.

        It returns after `stop_providers`, `close`, Ctrl-C or SIGTERM. If an error ends one
        provider, such as the loss of the daemon, it stops the others and raises that.
        """
        self._providers.run()

    def stop_providers(self) -> None:
        """Withdraws every offer once its present batch is answered, and does not wait for that.

        Any thread may call it, and so may a provider or a signal handler.
        """
        self._providers.stop()

    def status(self) -> dict[str, Any]:
        """The daemon's GPUs, models and clients, as `pillion status --json` prints them."""
        status: dict[str, Any] = json.loads(self._native.status())
        return status

    @overload
    def empty(
        self, shape: int | Sequence[int], dtype: DTypeLike = ..., *, device: None = None
    ) -> NDArray[Any]: ...
    @overload
    def empty(
        self, shape: int | Sequence[int], dtype: DTypeLike = ..., *, device: str
    ) -> DeviceTensor: ...
    def empty(
        self, shape: Any, dtype: DTypeLike = "float32", *, device: str | None = None
    ) -> NDArray[Any] | DeviceTensor:
        """An array in shared memory, with any values, or a tensor on a GPU such as "hip:0".

        It and its contiguous slices go to and from a model with no copy.
        """
        lengths = [operator.index(length) for length in (shape if np.ndim(shape) else [shape])]
        if not all(0 <= length <= sys.maxsize for length in lengths):
            raise InvalidRequest(f"expected lengths of 0 or more, got {tuple(lengths)}")
        name = _dtypes.name_of(dtype)
        if device is None or device == "cpu":
            return self._native.empty(lengths, name)
        memory = self._native.allocate_on(device, lengths, name)
        return DeviceTensor(memory.device, memory.address, name, lengths, memory)

    def register(self, memory: Any) -> Any:
        """Lets the daemon use memory that the program has already, while the result is referenced.

        It takes a tensor on a GPU and gives a `DeviceTensor`. Or it takes shared memory, such as a
        `SharedMemory`, an `mmap` of a memfd, or an array or tensor over one, and gives an array.
        Meanwhile, every contiguous view of that memory goes to and from a model with no copy,
        unless it lies on a GPU and the daemon cannot open it.
        """
        memory = adopt(memory, None)
        if isinstance(memory, DeviceTensor):
            owner = (self._native.register(memory._placed), memory)
            tensor = DeviceTensor(memory.device, memory.address, memory.dtype, memory.shape, owner)
            tensor._follow_producer = memory._follow_producer
            return tensor
        if not isinstance(memory, np.ndarray):
            try:
                memory = np.asarray(memoryview(getattr(memory, "buf", memory)))
            except TypeError:
                raise InvalidRequest(
                    f"expected a buffer or a tensor, got {type(memory).__name__}"
                ) from None
        if not memory.flags.c_contiguous:
            raise InvalidRequest(
                "expected contiguous memory; register the whole that it is a view of"
            )
        address = memory.__array_interface__["data"][0]
        listing = self._native.register(
            _native.Placed(None, address, "uint8", [memory.nbytes], memory)
        )
        return array_at(
            address, memory.dtype, memory.shape, None, not memory.flags.writeable, (listing, memory)
        )

    def close(self) -> None:
        """Ends the connection. Requests in flight raise `Unavailable`, and arrays stay valid."""
        self._providers.stop_at_once()
        self._native.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
