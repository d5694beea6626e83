"""`pillion.InferenceSession`."""

from __future__ import annotations

import json
import os
import sys
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .. import _dtypes
from .._device import DeviceTensor
from .._errors import Cancelled, Error, InvalidRequest, ModelError, Unavailable
from .._result import Result
from . import description, gpu, options, summary, values, watch
from .asked import SessionRequest, run_obstacle
from .binding import IOBinding
from .description import ModelMetadata, NodeArg
from .real import session_class
from .shared_model import SharedModel
from .source import ModelBytes, ModelFile

SETTINGS_VARIABLE = "PILLION_SESSION_SETTINGS"
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_OWN_SEED = "it draws random numbers from a seed of its own, and other clients would draw too"
_SET_SEED = (
    "it draws random numbers, and `set_seed` has been called, or onnxruntime was imported before "
    "pillion could see that"
)


class InferenceSession:
    """Stands in for onnxruntime's, with a model that the daemon holds for every process.

    Any number of threads may use it at once, and it keeps working in a child of `fork`.

    Args:
        path_or_bytes: an ONNX file, or its bytes.
        sess_options: onnxruntime's. `intra_op_num_threads` bounds a run's threads, and others that
            only tune have no effect. Any other reaches the daemon's engine, or else
            the model runs in process, with a warning.
        providers: the daemon chooses the engine, and `get_providers` says which. If these ask for
            a GPU that the daemon does not use and this Python's onnxruntime can, the model runs
            in process instead, with a warning.
        provider_options: these are treated as `sess_options` are.
        settings: those of `Client.load`, such as `{"max_batch": 8}`.
        socket: by default `PILLION_SOCKET`, else this user's.
    """

    _real_session: Any = None
    # If not, the real session does everything.
    _is_shared = False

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
        self._real_keywords = dict(kwargs, providers=providers, provider_options=provider_options)
        self._opening_real = threading.Lock()
        self._request = SessionRequest(sess_options, kwargs)
        self._gpu_request = gpu.parse(providers, provider_options, self._request.providers)
        self._settings = {**_default_settings(), **(settings or {})}
        self._socket = None if socket is None else os.path.abspath(socket)
        self._open_model()

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """Gives the outputs in the order asked, or all of them for `None`."""
        if run_options is None and self._is_shared and not self._draws:
            on_cpu = self._check_device if self._expects_gpu else None
            try:
                outputs = self._shared_model.run(output_names, input_feed, on_cpu)
            except Unavailable as error:
                return self._run_shared(output_names, input_feed, None, failure=error)
            except Error as error:
                if not self._scalar_obstacle(input_feed):
                    raise self._error_for(error) from None
                outputs = None
            if outputs is not None:
                return outputs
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

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """`run`, whose outputs are `OrtValue`s on the host."""
        real = self._real_for(input_dict_ort_values, run_options)
        if real is not None:
            return list(real.run_with_ort_values(output_names, input_dict_ort_values, run_options))
        outputs = self._run_shared(output_names, input_dict_ort_values, run_options)
        return [values.wrap(output) for output in outputs]

    def io_binding(self) -> Any:
        """Binds inputs and outputs where they lie, on the host or on a GPU."""
        return IOBinding(self) if self._is_shared else self._real_session.io_binding()

    def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> None:
        """Runs a binding from `io_binding`. Its outputs are complete when this returns."""
        if not isinstance(iobinding, IOBinding):
            if self._real_session is None:
                raise TypeError(f"expected a binding from `io_binding`, got {type(iobinding)}")
            self._real_session.run_with_iobinding(iobinding, run_options)
        elif iobinding._session is not self:
            raise InvalidRequest("this binding is another session's")
        elif (real := self._real_for(iobinding._feed(), run_options)) is not None:
            iobinding._run_in_process(real, run_options)
        else:
            iobinding._run_shared(run_options)

    def get_inputs(self) -> list[NodeArg]:
        """The inputs, as the model's file declares them."""
        return self._inputs_meta

    def get_outputs(self) -> list[NodeArg]:
        """The outputs, as the model's file declares them."""
        return self._outputs_meta

    def get_overridable_initializers(self) -> list[NodeArg]:
        """None for a shared model, whose weights are shared."""
        return [] if self._is_shared else list(self._real_session.get_overridable_initializers())

    def get_modelmeta(self) -> ModelMetadata:
        """What the model's file says about it."""
        return self._model_meta

    def get_providers(self) -> list[str]:
        """The provider that matches the engine that runs the model, and last the CPU's."""
        if not self._is_shared:
            return list(self._real_session.get_providers())
        return description.providers(self._shared_model.model)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """For a shared model, no options for each provider."""
        if not self._is_shared:
            return dict(self._real_session.get_provider_options())
        return {provider: {} for provider in self.get_providers()}

    def get_session_options(self) -> Any:
        """The options that were given, or the default ones."""
        if self._sess_options is None:
            self._sess_options = options.default_options()
        return self._sess_options

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """Has the effect that these would have had in the constructor."""
        self._real_keywords.update(providers=providers, provider_options=provider_options)
        if self._real_session is not None:
            self._real_session.set_providers(providers, provider_options)
        before = self._gpu_request
        self._gpu_request = gpu.parse(providers, provider_options, self._request.providers)
        if self._is_shared and self._gpu_request != before:
            self._place(self._shared_model.source)

    def disable_fallback(self) -> None:
        """Has no effect: a run that fails is never tried on another provider."""

    def enable_fallback(self) -> None:
        """Has no effect: a run that fails is never tried on another provider."""

    def __getattr__(self, name: str) -> Any:
        if self._real_session is not None and (name == "_sess" or not name.startswith("_")):
            return getattr(self._real_session, name)
        hint = "" if name.startswith("_") else "; use `run`, or onnxruntime's session for this"
        raise AttributeError(f"pillion's InferenceSession does not support {name!r}{hint}")

    def _open_model(self) -> None:
        path = self._model_path
        self._place(ModelBytes(self._model_bytes or b"") if path is None else ModelFile(path))

    def _place(self, source: ModelBytes | ModelFile) -> None:
        obstacle = self._request.obstacle() or self._gpu_request.obstacle() or self._share(source)
        if obstacle:
            self._stay_in_process(source.original(), obstacle)

    def _share(self, source: ModelBytes | ModelFile) -> str | None:
        """Gives the reason, if the shared model would not give this session's answers."""
        asked = self._request.settings()
        settings = {**self._gpu_request.settings(), **asked, **self._settings}
        try:
            self._shared_model = SharedModel(source, settings, self._socket)
        except (InvalidRequest, ModelError) as refusal:
            if "onnxruntime" not in asked or session_class() is None:
                raise
            return str(refusal)
        model = self._shared_model.model
        self._draws = model._properties.get("draws")
        if self._draws and watch.may_be_seeded:
            return _SET_SEED
        if self._draws == "seeded":
            if session_class() is not None:
                return _OWN_SEED
            self._warn(f"will not repeat its answers without onnxruntime installed: {_OWN_SEED}")
        fixed = self._request.fixed_axes()
        self._inputs_meta = [description.node_arg(spec, fixed) for spec in model.inputs]
        self._outputs_meta = [description.node_arg(spec, fixed) for spec in model.outputs]
        self._model_meta = description.metadata(model)
        scalars = (spec.name for spec in model.inputs if spec.shape == ())
        self._scalars = {name: f"may_have_an_axis:{name}" in model._properties for name in scalars}
        self._is_shared, self._expects_gpu = True, bool(self._gpu_request.providers)
        if not self._gpu_request.is_met_by(description.providers(model)):
            self._stay_on_gpu("; ".join(("the daemon has it on the CPU", *model.notes)))
        if self._is_shared:
            summary.record(self._model_path or self._model_bytes)
        return None

    def _stay_in_process(self, model: str | bytes | None, reason: str) -> None:
        real = self._real_session or self._open_real(model, reason)
        self._inputs_meta, self._outputs_meta = real.get_inputs(), real.get_outputs()
        self._model_meta, self._is_shared = real.get_modelmeta(), False

    def _real(self, reason: str) -> Any:
        """The copy in process beside a shared model, which is opened at its first use."""
        if self._real_session is None:
            with self._opening_real:
                if self._real_session is None:
                    self._open_real(self._shared_model.source.original(), reason)
        return self._real_session

    def _open_real(self, model: str | bytes | None, reason: str) -> Any:
        kind = session_class()
        if kind is None:
            raise InvalidRequest(f"{reason}; with onnxruntime installed, it would run in process")
        # A model that neither can open raises onnxruntime's own error, and needs no warning.
        self._real_session = kind(model, self._request.for_onnxruntime(), **self._real_keywords)
        summary.record(self._model_path or self._model_bytes, reason)
        self._warn(f"is loaded in this process, and that copy is not shared: {reason}")
        return self._real_session

    def _stay_on_gpu(self, reason: str) -> None:
        real, request = self._real_session, self._gpu_request
        kind = request.session_class()
        if real is None and kind is not None:
            model = self._shared_model.source.original()
            real = kind(model, self._request.for_onnxruntime(), **self._real_keywords)
        # A build for a GPU takes the CPU itself where it finds none, and then sharing is better.
        if real is None or not request.is_met_by(real.get_providers()):
            self._warn_of_cpu(f"{reason}; nor can this Python's onnxruntime use that provider")
            return
        self._real_session, self._is_shared = real, False
        summary.record(self._model_path or self._model_bytes, f"it asks for a GPU, and {reason}")
        self._warn(f"stays on the GPU in this process, and that copy is not shared: {reason}")

    def _check_device(self, result: Result) -> None:
        stats = result.stats
        if stats.device is None and stats.batch_reason not in ("cached", "empty"):
            self._warn_of_cpu(
                "the daemon has no program for this shape yet; `pillion status` says why"
                if stats.fallback
                else "the daemon has it there now; `pillion status` says why"
            )

    def _warn_of_cpu(self, reason: str) -> None:
        self._expects_gpu = False
        self._warn(f"runs on the CPU, and not on {self._gpu_request.providers[0]}: {reason}")

    def _warn(self, what: str) -> None:
        frame, level = sys._getframe(), 1
        while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
            frame, level = frame.f_back, level + 1
        message = f"pillion: {self._model_path or 'a model'} {what}"
        warnings.warn(message, RuntimeWarning, stacklevel=level)

    def _error_for(self, error: Error) -> Error:
        """What a run raises in place of `error`."""
        return error

    def _run_model(
        self, names: Sequence[str] | None, feed: Mapping[str, Any], run_options: Any
    ) -> list[Any]:
        real = self._real_for(feed, run_options)
        if real is not None:
            return list(real.run(names, feed, run_options))
        return self._run_shared(names, feed, run_options)

    def _real_for(self, feed: Mapping[str, Any], run_options: Any) -> Any:
        """The session in process, if such a run must go there."""
        if not self._is_shared:
            return self._real_session
        if run_options is not None and (obstacle := run_obstacle(run_options)):
            return self._real(obstacle)
        if self._scalars and (obstacle := self._scalar_obstacle(feed)):
            return self._real(obstacle)
        return self._real(_SET_SEED) if self._draws and watch.may_be_seeded else None

    def _scalar_obstacle(self, feed: Mapping[str, Any]) -> str | None:
        """onnxruntime takes any shape for a scalar. The daemon says where it takes `[1]`."""
        for name, may_have_an_axis in self._scalars.items() if isinstance(feed, Mapping) else ():
            shape = values.shape_of(feed.get(name))
            if shape and not (may_have_an_axis and shape == [1]):
                return f"it is given {shape} for the scalar {name!r}"
        return None

    def _run_shared(
        self,
        names: Sequence[str] | None,
        feed: Mapping[str, Any],
        run_options: Any,
        places: Mapping[str, Any] | None = None,
        failure: Unavailable | None = None,
    ) -> list[Any]:
        if run_options is not None and run_options.terminate:
            raise Cancelled("`terminate` is set in the run options")
        if isinstance(names, str):
            raise TypeError(f"expected a list of outputs' names or None, got the str {names!r}")
        every = [output.name for output in self._outputs_meta]
        wanted = list(names or every)
        # A request that names no outputs takes the client's shortest path.
        named = None if wanted == every else list(dict.fromkeys(wanted))
        try:
            if isinstance(feed, Mapping) and any(
                type(it) is not np.ndarray for it in feed.values()
            ):
                feed = {name: values.unwrap(value) for name, value in feed.items()}
            result = self._shared_model.infer(
                feed, named, places, self._gpu_request.stream, failure
            )
            if self._expects_gpu:
                self._check_device(result)
            arrays = {name: _with_text(name, array) for name, array in result.items()}
        except Error as error:
            raise self._error_for(error) from None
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


def _with_text(name: str, array: Any) -> Any:
    if isinstance(array, DeviceTensor) or array.dtype.kind != "O":
        return array
    try:
        texts: list[Any] = [string.decode() for string in array.flat]
    except UnicodeDecodeError as error:
        raise ModelError(f"output {name!r} is not UTF-8: {error}") from None
    return _dtypes.strings_array(texts, array.shape)
