"""A model that outlasts forks, restarts of the daemon and unloads."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from .. import _native
from .._client import Client
from .._errors import Error, NotFound
from .._model import Model
from .._result import Result
from .connection import current_client
from .source import ModelBytes, ModelFile, changed


class SharedModel:
    """Threads need no lock here: loading a model twice gives the same one."""

    def __init__(
        self, source: ModelBytes | ModelFile, settings: Mapping[str, Any], socket: str | None
    ) -> None:
        self.source, self._settings, self._socket = source, settings, socket
        self._use(self._load(current_client(socket)))

    def infer(
        self,
        inputs: Mapping[str, Any],
        outputs: list[str] | None,
        out: Mapping[str, Any] | None,
        stream: int | None,
    ) -> Result:
        """Sends a request again only if the daemon found no model for it, so none runs twice."""
        client, model = current_client(self._socket), self.model
        if model._client is client:
            with contextlib.suppress(NotFound):
                return model.infer(inputs, outputs=outputs, out=out, stream=stream)
        model = self._find_again(client)
        self._use(model)
        return model.infer(inputs, outputs=outputs, out=out, stream=stream)

    def _use(self, model: Model) -> None:
        self.model, self.run = model, _native.Session(model._native).run

    def _load(self, client: Client) -> Model:
        model = client.load(self.source.original(), **self._settings)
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
        if loaded._native.fingerprint != self.model._native.fingerprint:
            raise changed()
        return loaded
