"""A model that outlasts forks, restarts of the daemon and unloads."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .._errors import NotFound, Unavailable
from .._result import Result
from .connection import current_client
from .source import ModelBytes, ModelFile


class SharedModel:
    """Threads need no lock here: loading a model twice gives the same one."""

    def __init__(self, source: ModelBytes | ModelFile, socket: str | None) -> None:
        self.source, self._socket = source, socket
        self.model = source.load(current_client(socket))

    def infer(self, inputs: Mapping[str, Any], outputs: list[str] | None) -> Result:
        """Sends a request again only if the daemon found no model for it, so none runs twice."""
        client, model = current_client(self._socket), self.model
        if model._client is client:
            try:
                return model.infer(inputs, outputs=outputs)
            except NotFound:
                pass
            except Unavailable as error:
                # It was unloaded, and another session noticed first.
                if not str(error).endswith("is still loading"):
                    raise
        model = self.model = self.source.load(client)
        return model.infer(inputs, outputs=outputs)
