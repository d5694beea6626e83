"""A model that outlasts forks, restarts of the daemon and unloads."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from .. import _dtypes, _native
from .._client import Client
from .._device import DeviceTensor
from .._errors import Error, NotFound, Unavailable
from .._model import Model
from .._result import Result
from .connection import current_client, try_again
from .source import ModelBytes, ModelFile, changed


class SharedModel:
    """Threads need no lock here: loading a model twice gives the same one."""

    def __init__(
        self, source: ModelBytes | ModelFile, settings: Mapping[str, Any], socket: str | None
    ) -> None:
        self.source, self._settings, self._socket = source, settings, socket
        try:
            model = self._load(current_client(socket))
        except Unavailable as error:
            model = try_again(error, socket, lambda _: self._load(current_client(socket)), True)
        # An operator may have it follow other models, but its file must stay the same.
        self._content = model._native.stands_for
        self._use(model)

    def infer(
        self,
        inputs: Mapping[str, Any],
        outputs: list[str] | None,
        out: Mapping[str, Any] | None,
        stream: int | None,
        failure: Unavailable | None = None,
    ) -> Result:
        """`failure` is given if these arguments have been tried once."""

        def call(is_resent: bool) -> Result:
            client, model = current_client(self._socket), self.model
            keywords: dict[str, Any] = {"outputs": outputs, "out": out, "stream": stream}
            if model._client is client:
                # Then it has not run.
                with contextlib.suppress(NotFound):
                    return _marked(model, is_resent).infer(inputs, **keywords)
            model = self._find_again(client)
            self._use(model)
            return _marked(model, is_resent).infer(inputs, **keywords)

        try:
            if failure is None:
                return call(False)
        except Unavailable as error:
            failure = error
        return try_again(failure, self._socket, call, not _may_overlap(inputs, out or {}))

    def _use(self, model: Model) -> None:
        self.model, self.run = model, _native.Session(model._native).run

    def _load(self, client: Client) -> Model:
        model = client._load_file(self.source.original(), None, self._settings, is_session=True)
        # Forks and unloads need `source` anyway, so the client need not hold a second copy.
        model._native.forget_source()
        return model

    def _find_again(self, client: Client) -> Model:
        # After a fork the daemon has it still, and need not read the file.
        if self.model._client is not client:
            with contextlib.suppress(Error):
                found = Model(client, client._native.model(self.model.name, True))
                if found._native.fingerprint == self.model._native.fingerprint:
                    return found
        loaded = self._load(client)
        if loaded._native.stands_for != self._content:
            raise changed()
        return loaded


def _marked(model: Model, is_resent: bool) -> Model:
    return Model(model._client, model._native.resending()) if is_resent else model


def _may_overlap(inputs: Mapping[str, Any], places: Mapping[str, Any]) -> bool:
    """If so, a run that was interrupted may have written over its own inputs."""
    given = [place for place in places.values() if not isinstance(place, (str, type(None)))]
    return any(_overlap(value, place) for place in given for value in inputs.values())


def _overlap(one: Any, other: Any) -> bool:
    if isinstance(one, np.ndarray) and isinstance(other, np.ndarray):
        return np.may_share_memory(one, other)
    elif isinstance(one, DeviceTensor) and isinstance(other, DeviceTensor):
        first, second = sorted((one, other), key=lambda tensor: tensor.address)
        size = math.prod(first.shape) * _dtypes.to_numpy(first.dtype).itemsize
        return second.address < first.address + size
    # Nothing is known of another library's tensor.
    return not all(isinstance(it, (np.ndarray, DeviceTensor, list)) for it in (one, other))
