"""The session that `pillion run` puts into a real onnxruntime, which does what pillion cannot."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import onnxruntime
from onnxruntime.capi import onnxruntime_inference_collection, onnxruntime_pybind11_state

from .._errors import Error, InvalidRequest, ModelError, Unavailable
from . import rules, session, watch
from .asked import cannot_honour
from .description import NodeArg

_RealSession = onnxruntime.InferenceSession


class InvalidArgument(InvalidRequest, onnxruntime_pybind11_state.InvalidArgument):  # type: ignore[misc]
    """Caught by a program that expects either library's error."""


class Fail(
    ModelError,
    onnxruntime_pybind11_state.Fail,  # type: ignore[misc]
    onnxruntime_pybind11_state.RuntimeException,  # type: ignore[misc]
):
    """Caught by a program that expects either library's error."""


class InferenceSession(session.InferenceSession):
    """`pillion.InferenceSession`, which turns to a real session for what it cannot do."""

    _real_class = _RealSession

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The real session's, as a run that overrides one goes there."""
        return list(self._real_with("get_overridable_initializers").get_overridable_initializers())

    def __getattr__(self, name: str) -> Any:
        if name == "_providers":
            return self.get_providers()
        # onnxruntime's IOBinding takes the native session from here.
        if name == "_sess":
            return self._real_with("IOBinding")._sess
        if name.startswith("_") or not hasattr(_RealSession, name):
            return super().__getattr__(name)
        # Only a call opens the real session, not a `hasattr`.
        return lambda *given, **keywords: getattr(self._real_with(name), name)(*given, **keywords)

    def _open_model(self) -> None:
        try:
            given = (it for it in rules.ONLY_IN_PROCESS if getattr(self._sess_options, it, False))
            if obstacle := cannot_honour(given):
                raise InvalidRequest(obstacle)
            super()._open_model()
            return
        except Unavailable:
            raise
        except Error as refusal:
            reason = str(refusal)
        self._stay_in_process(self._model_path or self._model_bytes, reason)

    def _error_for(self, error: Error) -> Error:
        if isinstance(error, InvalidRequest):
            return InvalidArgument(str(error))
        return Fail(str(error)) if isinstance(error, ModelError) else error

    def _real_for(self, feed: Mapping[str, Any], run_options: Any) -> Any:
        # More than its inputs may be initializers to override.
        if self._is_shared and len(feed) > len(self._inputs_meta):
            others = set(feed) - {given.name for given in self._inputs_meta}
            return self._real_with(f"the feeds {sorted(others)}")
        return super()._real_for(feed, run_options)

    def _real_with(self, need: str) -> Any:
        return self._real(f"a shared model does not support {need}")


def install() -> None:
    """Replaces the session in both places that programs import it from."""
    watch.start(is_just_imported=True)
    onnxruntime.InferenceSession = InferenceSession
    onnxruntime_inference_collection.InferenceSession = InferenceSession
