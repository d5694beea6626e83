"""`InferenceSession.io_binding`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._device import DeviceTensor
from .._errors import InvalidRequest
from . import values

if TYPE_CHECKING:
    from .session import InferenceSession


class _Bound(NamedTuple):
    # An array, a tensor, or for an output with no place its device's name.
    value: Any
    # The method that bound it, and its arguments after the name.
    method: str
    arguments: tuple[Any, ...]


class IOBinding:
    """Stands in for onnxruntime's, with the same methods."""

    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._inputs: dict[str, _Bound] = {}
        self._outputs: dict[str, _Bound] = {}
        self._results: list[Any] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        # A provider for a GPU uploads it now, so its program may use the array again.
        array = np.array(arr_on_cpu) if self._session._gpu_request.providers else arr_on_cpu
        self._inputs[name] = _Bound(array, "bind_cpu_input", (array,))

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        tensor = values.at(device_type, buffer_ptr, element_type, shape)
        arguments = device_type, device_id, element_type, shape, buffer_ptr
        self._inputs[name] = _Bound(tensor, "bind_input", arguments)

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self._inputs[name] = _Bound(values.unwrap(ortvalue), "bind_ortvalue_input", (ortvalue,))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        if buffer_ptr is None:
            place = self._device_name(device_type, device_id)
        elif element_type is None or shape is None:
            raise InvalidRequest("`buffer_ptr` needs `element_type` and `shape`")
        else:
            place = values.at(device_type, buffer_ptr, element_type, shape)
        arguments = device_type, device_id, element_type, shape, buffer_ptr
        self._outputs[name] = _Bound(place, "bind_output", arguments)

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        self._outputs[name] = _Bound(values.unwrap(ortvalue), "bind_ortvalue_output", (ortvalue,))

    def synchronize_inputs(self) -> None:
        """Waits for all of this process's work on the GPUs that the inputs lie on."""
        inputs = [bound.value for bound in self._inputs.values()]
        for device in {tensor.device for tensor in inputs if isinstance(tensor, DeviceTensor)}:
            _native.synchronize(device)

    def synchronize_outputs(self) -> None:
        """Has no effect: outputs are complete when a run returns."""

    def get_outputs(self) -> list[Any]:
        """Those of the last run as `OrtValue`s, in the order in which they were bound."""
        if not self._results:
            raise InvalidRequest("this binding has no outputs yet; bind some, and run it")
        return [values.wrap(output) for output in self._results]

    def copy_outputs_to_cpu(self) -> list[NDArray[Any]]:
        return [np.array(output.numpy()) for output in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results = []

    def _feed(self) -> dict[str, Any]:
        return {name: bound.value for name, bound in self._inputs.items()}

    def _run_shared(self, run_options: Any) -> None:
        if not self._outputs:
            raise InvalidRequest("this binding has no outputs; bind at least one")
        places = {name: bound.value for name, bound in self._outputs.items()}
        # The last outputs' memory is free for this run, unless the program holds them.
        self._results = []
        self._results = self._session._run_shared(list(places), self._feed(), run_options, places)

    def _run_in_process(self, real_session: Any, run_options: Any) -> None:
        binding = real_session.io_binding()
        for name, bound in (*self._inputs.items(), *self._outputs.items()):
            getattr(binding, bound.method)(name, *bound.arguments)
        real_session.run_with_iobinding(binding, run_options)
        self._results = binding.get_outputs()

    def _device_name(self, device_type: str, device_id: int) -> str:
        if device_type.lower() == "cpu":
            return "cpu"
        if device_type.lower() not in ("cuda", "gpu", "hip"):
            raise InvalidRequest(f'expected the device "cpu" or "cuda", got {device_type!r}')
        # onnxruntime calls an AMD GPU "cuda" too.
        is_amd = device_type == "hip" or self._session._shared_model.model.engine == "migraphx"
        return f"{'hip' if is_amd else 'cuda'}:{device_id}"
