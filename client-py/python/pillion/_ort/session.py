"""`pillion.InferenceSession`."""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .. import _dtypes
from .._errors import Cancelled, InvalidRequest, ModelError
from . import description, options
from .description import ModelMetadata, NodeArg
from .shared_model import SharedModel
from .source import ModelBytes, ModelFile

SETTINGS_VARIABLE = "PILLION_SESSION_SETTINGS"


class InferenceSession:
    """Stands in for onnxruntime's, with a model that the daemon holds for every process.

    Any number of threads may use it at once, and it keeps working in a child of `fork`.

    Args:
        path_or_bytes: an ONNX file, or its bytes.
        sess_options: onnxruntime's. Those that only tune have no effect, and those that would
            change answers raise `InvalidRequest`.
        providers: accepted, as are `provider_options` and other keywords. The daemon chooses the
            engine, and `get_providers` says which.
        settings: those of `Client.load`, such as `{"max_batch": 8}`.
        socket: by default `PILLION_SOCKET`, else this user's.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: Sequence[str | tuple[str, dict[Any, Any]]] | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        *,
        settings: Mapping[str, Any] | None = None,
        socket: str | os.PathLike[str] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, (str, bytes, os.PathLike)):
            raise TypeError(f"expected a path or bytes, got {type(path_or_bytes).__name__}")
        # Libraries read these three from onnxruntime's sessions.
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fsdecode(path_or_bytes)
        self._sess_options = sess_options
        self._open_model(
            {**_default_settings(), **(settings or {})},
            None if socket is None else os.path.abspath(socket),
        )

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """Gives the outputs in the order asked, or all of them for `None`."""
        return self._run_model(output_names, input_feed, run_options)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Calls `callback(outputs, user_data, error)` on another thread. Success has no error."""
        feed = dict(input_feed)

        def run_and_call_back() -> None:
            try:
                outputs, failure = self._run_model(output_names, feed, run_options), ""
            except Exception as error:
                outputs, failure = [], str(error) or repr(error)
            callback(outputs, user_data, failure)

        threading.Thread(target=run_and_call_back, name="pillion-run-async").start()

    def get_inputs(self) -> list[NodeArg]:
        """The inputs, as the model's file declares them."""
        return self._inputs_meta

    def get_outputs(self) -> list[NodeArg]:
        """The outputs, as the model's file declares them."""
        return self._outputs_meta

    def get_overridable_initializers(self) -> list[NodeArg]:
        """None: the weights are shared."""
        return []

    def get_modelmeta(self) -> ModelMetadata:
        """What the model's file says about it."""
        return self._model_meta

    def get_providers(self) -> list[str]:
        """The provider that matches the daemon's engine, and last the CPU's."""
        return description.providers(self._shared_model.model)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """No options, for each provider."""
        return {provider: {} for provider in self.get_providers()}

    def get_session_options(self) -> Any:
        """The options that were given, or the default ones."""
        if self._sess_options is None:
            self._sess_options = options.default_options()
        return self._sess_options

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """Has no effect: the daemon chooses the engine."""

    def disable_fallback(self) -> None:
        """Has no effect: a run that fails is never tried on another provider."""

    def enable_fallback(self) -> None:
        """Has no effect: a run that fails is never tried on another provider."""

    def __getattr__(self, name: str) -> Any:
        hint = "" if name.startswith("_") else "; use `run`, or onnxruntime's session for this"
        raise AttributeError(f"pillion's InferenceSession does not support {name!r}{hint}")

    def _open_model(self, settings: Mapping[str, Any], socket: str | None) -> None:
        options.warn_if_unwatched(self._sess_options)
        _refuse_obstacle(self._sess_options)
        if not getattr(self._sess_options, "enable_cpu_mem_arena", True):
            settings = {"keep_memory": False, **settings}
        path = self._model_path
        source = ModelBytes(self._model_bytes or b"") if path is None else ModelFile(path)
        self._shared_model = SharedModel(source, settings, socket)
        model = self._shared_model.model
        self._inputs_meta = [description.node_arg(spec) for spec in model.inputs]
        self._outputs_meta = [description.node_arg(spec) for spec in model.outputs]
        self._model_meta = description.metadata(model)

    def _run_model(
        self, names: Sequence[str] | None, feed: Mapping[str, Any], run_options: Any
    ) -> list[Any]:
        if run_options is not None:
            _refuse_obstacle(run_options)
            if getattr(run_options, "terminate", False):
                raise Cancelled("`terminate` is set in the run options")
        if isinstance(names, str):
            raise TypeError(f"expected a list of outputs' names or None, got the str {names!r}")
        every = [output.name for output in self._outputs_meta]
        wanted = list(names or every)
        # A request that names no outputs takes the client's shortest path.
        result = self._shared_model.infer(
            feed, None if wanted == every else list(dict.fromkeys(wanted))
        )
        arrays = {name: _with_text(name, array) for name, array in result.items()}
        if len(arrays) == len(wanted):
            return [arrays[name] for name in wanted]
        return [arrays[name].copy() for name in wanted]


def _default_settings() -> dict[str, Any]:
    text = os.environ.get(SETTINGS_VARIABLE) or "{}"
    try:
        settings = json.loads(text)
    except ValueError:
        settings = None
    if not isinstance(settings, dict):
        raise InvalidRequest(
            f'{SETTINGS_VARIABLE}: expected a JSON object such as {{"max_batch": 8}}, got {text!r}'
        )
    return settings


def _refuse_obstacle(given: Any) -> None:
    obstacle = options.obstacle(given)
    if obstacle:
        raise InvalidRequest(obstacle)


def _with_text(name: str, array: Any) -> Any:
    if array.dtype.kind != "O":
        return array
    try:
        texts: list[Any] = [string.decode() for string in array.flat]
    except UnicodeDecodeError as error:
        raise ModelError(f"output {name!r} is not UTF-8: {error}") from None
    return _dtypes.strings_array(texts, array.shape)
