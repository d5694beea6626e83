"""One function, offered as a model."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Optional

from numpy.typing import DTypeLike

from . import _dtypes, _native, _settings
from ._errors import InvalidRequest, ModelError

Specs = Mapping[str, tuple[DTypeLike, Optional[Sequence[int]]]]

# Of an exception's message, the caller gets so many characters.
_LONGEST_MESSAGE = 2000


class Offer:
    """It stands until it has been served and stopped, or is dropped."""

    def __init__(
        self,
        client: _native.Client,
        name: str,
        function: Callable[..., Any],
        inputs: Specs,
        outputs: Specs,
        device: str | None,
        settings: Mapping[str, object],
    ) -> None:
        try:
            takes, gives = _specs("input", inputs), _specs("output", outputs)
            streams = _is_generator(function)
            self._takes_out = _check_parameters(function, list(inputs))
        except InvalidRequest as error:
            raise InvalidRequest(f"provider {name!r}: {error}") from None
        self.name, self._function = name, function
        gpu = None if device == "cpu" else device
        encoded = _settings.encode(settings)
        self._native = _native.Provider(client, name, takes, gives, encoded, streams, gpu)

    def serve(self) -> None:
        self._native.serve(self._function, self._takes_out, self._report)

    def stop(self) -> None:
        self._native.stop()

    def _report(self, error: BaseException) -> tuple[bool, str]:
        # Most programs never need it, and it is slow to import.
        import logging

        is_invalid = isinstance(error, InvalidRequest)
        level = logging.INFO if is_invalid else logging.ERROR
        logger = logging.getLogger("pillion.provider")
        logger.log(level, "provider %r raised", self.name, exc_info=error)
        if is_invalid or type(error) is ModelError:
            message = str(error)
        else:
            message = "".join(traceback.format_exception_only(type(error), error)).strip()
        return is_invalid, message[:_LONGEST_MESSAGE].encode(errors="backslashreplace").decode()


def _specs(role: str, specs: Specs) -> list[tuple[str, str, list[int] | None]]:
    example = "such as ('float32', (-1, 3))"
    if not isinstance(specs, Mapping):
        raise InvalidRequest(f"expected a dict of {role}s, each {example}, got {specs!r}")
    described = []
    for name, spec in specs.items():
        if not isinstance(name, str):
            raise InvalidRequest(f"expected the name of an {role}, got {name!r}")
        try:
            if not isinstance(spec, (tuple, list)) or len(spec) != 2:
                raise InvalidRequest(f"expected a type and a shape, {example}, got {spec!r}")
            axes: Any = spec[1]
            shape = None if axes is None and role == "output" else _dtypes.declared_shape(axes)
            described.append((name, _dtypes.declared(spec[0]), shape))
        except InvalidRequest as error:
            raise InvalidRequest(f"{role} {name!r}: {error}") from None
    return described


def _is_generator(function: Callable[..., Any]) -> bool:
    if not callable(function):
        raise InvalidRequest(f"expected a function, got {type(function).__name__}")
    forms = (function, type(function).__call__)
    if any(inspect.iscoroutinefunction(form) or inspect.isasyncgenfunction(form) for form in forms):
        raise InvalidRequest("it is an `async def`; use a plain `def`, which gets its own thread")
    return any(map(inspect.isgeneratorfunction, forms))


def _check_parameters(function: Callable[..., Any], inputs: list[str]) -> bool:
    """Gives whether it takes `out`."""
    try:
        signature = inspect.signature(function)
    except ValueError:
        # Some compiled functions have none.
        return False
    takes_out = "out" in signature.parameters and "out" not in inputs
    try:
        signature.bind(**dict.fromkeys([*inputs, "out"] if takes_out else inputs))
    except TypeError as error:
        raise InvalidRequest(
            f"its function gets the inputs {inputs} by keyword, but takes {signature}: {error}"
        ) from None
    return takes_out
