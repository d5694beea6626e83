"""What stands for tensors while a pipeline is built."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

from ._errors import InvalidRequest

if TYPE_CHECKING:
    from ._pipeline import Pipeline


class Placeholder:
    """A tensor of a pipeline: one of its inputs, or an output of a step. It has no values."""

    def __init__(self, pipeline: Pipeline, name: str) -> None:
        self._pipeline, self._name = pipeline, name

    def __bool__(self) -> NoReturn:
        raise InvalidRequest(
            f"{self!r} has no value until the pipeline runs; to skip a step, "
            "give it `when=` or `unless=`"
        )

    def __eq__(self, other: object) -> bool:
        # Else `if placeholder == 1:` would quietly take one branch for good.
        return self.__bool__() if isinstance(other, (int, float, str, bytes)) else self is other

    __hash__ = object.__hash__

    def __array__(self, *arguments: object, **options: object) -> NoReturn:
        raise InvalidRequest(
            f"{self!r} has no value until the pipeline runs; compute on it in a provider"
        )

    def __repr__(self) -> str:
        return f"Placeholder({self._name!r} of {self._pipeline.name!r})"


class Step:
    """A step of a pipeline. `step["name"]` is the placeholder of one of its outputs."""

    name: str
    """As in `stats.steps`."""

    def __init__(self, pipeline: Pipeline, name: str, outputs: Sequence[str] | None) -> None:
        self._pipeline, self.name, self._outputs = pipeline, name, outputs

    def __getitem__(self, output: str) -> Placeholder:
        if not isinstance(output, str):
            raise InvalidRequest(f"expected the name of an output of {self!r}, got {output!r}")
        if self._outputs is not None and output not in self._outputs:
            raise InvalidRequest(f"{self!r} has no output {output!r}; it has {self._outputs}")
        return Placeholder(self._pipeline, f"{self.name}.{output}")

    def __repr__(self) -> str:
        return f"Step({self.name!r} of {self._pipeline.name!r})"
