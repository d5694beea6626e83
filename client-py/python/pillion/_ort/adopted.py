"""The session that `pillion run` puts into a real onnxruntime, which does what pillion cannot."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import onnxruntime
from onnxruntime.capi import onnxruntime_inference_collection, onnxruntime_pybind11_state

from .._errors import Error, InvalidRequest, ModelError, Unavailable
from . import options, session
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

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        **kwargs: Any,
    ) -> None:
        self._opening_real = threading.Lock()
        super().__init__(path_or_bytes, sess_options, providers, provider_options, **kwargs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The real session's, as a run that overrides one goes there."""
        return list(self._real("get_overridable_initializers").get_overridable_initializers())

    def __getattr__(self, name: str) -> Any:
        if name == "_providers":
            return self.get_providers()
        # onnxruntime's IOBinding takes the native session from here.
        if name == "_sess":
            return self._real("IOBinding")._sess
        if name.startswith("_") or not hasattr(_RealSession, name):
            return super().__getattr__(name)
        # Only a call opens the real session, not a `hasattr`.
        return lambda *given, **keywords: getattr(self._real(name), name)(*given, **keywords)

    def _open_model(self) -> None:
        try:
            if getattr(self._sess_options, "enable_profiling", False):
                raise InvalidRequest("a shared model cannot honour enable_profiling")
            super()._open_model()
            return
        except Unavailable:
            raise
        except Error as refusal:
            reason = str(refusal)
        real = self._open_real(self._model_path or self._model_bytes, reason)
        self._inputs_meta, self._outputs_meta = real.get_inputs(), real.get_outputs()
        self._model_meta = real.get_modelmeta()

    def _run_shared(
        self,
        names: Sequence[str] | None,
        feed: Mapping[str, Any],
        run_options: Any,
        places: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        try:
            return super()._run_shared(names, feed, run_options, places)
        except (InvalidRequest, ModelError) as error:
            kind = InvalidArgument if isinstance(error, InvalidRequest) else Fail
            raise kind(str(error)) from None

    def _real_for(self, feed: Mapping[str, Any], run_options: Any) -> Any:
        if not self._is_shared:
            return self._real_session
        if run_options is not None and options.obstacle(run_options):
            return self._real("adapters")
        # More than its inputs may be initializers to override.
        if len(feed) > len(self._inputs_meta):
            others = set(feed) - {given.name for given in self._inputs_meta}
            return self._real(f"the feeds {sorted(others)}")
        return None

    def _real(self, need: str) -> Any:
        if self._real_session is None:
            with self._opening_real:
                if self._real_session is None:
                    model = self._shared_model.source.original()
                    self._open_real(model, f"a shared model does not support {need}")
        return self._real_session

    def _open_real(self, model: str | bytes | None, reason: str) -> Any:
        # A model that neither can open raises onnxruntime's own error, and needs no warning.
        self._real_session = _RealSession(model, self._sess_options, **self._real_keywords)
        self._warn(f"is loaded in this process, and that copy is not shared: {reason}")
        return self._real_session


def install() -> None:
    """Replaces the session in both places that programs import it from."""
    options.watch_onnxruntime()
    onnxruntime.InferenceSession = InferenceSession
    onnxruntime_inference_collection.InferenceSession = InferenceSession
