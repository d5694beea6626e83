"""Builds a pipeline's definition. The daemon checks it against its models."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from numpy.typing import DTypeLike

from . import _dtypes, _settings
from ._errors import InvalidRequest
from ._placeholder import Placeholder, Step

if TYPE_CHECKING:
    from ._model import Model


class Pipeline:
    """A graph of models, built by calling them on placeholders. `Client.load` serves it:

        p = pillion.Pipeline("classify")
        pixels = p.model("resize")(image=p.input("image"))["pixels"]
        p.outputs(scores=p.model("resnet")(x=pixels)["logits"])

    `cache` is the size of a response cache for the whole of it, such as "64 MiB".
    """

    name: str
    """What it is served as, unless `Client.load` is given another."""

    def __init__(self, name: str, *, cache: str | int | None = None) -> None:
        self.name, self._cache = _name("a pipeline", name), cache
        self._inputs: dict[str, dict[str, object]] = {}
        self._steps: dict[str, dict[str, object]] = {}
        self._outputs: dict[str, str] = {}
        self._models: list[Model] = []

    def input(
        self, name: str, dtype: DTypeLike | None = None, shape: Sequence[int] | None = None
    ) -> Placeholder:
        """Adds an input. By default it has the type and shape that its steps take."""
        if _name("an input", name) in self._inputs:
            raise InvalidRequest(f"{self!r} has an input {name!r} already; use its placeholder")
        if name.partition(".")[0] in self._steps:
            raise InvalidRequest(f"input {name!r} reads like a step of {self!r}; rename one")
        spec: dict[str, object] = {}
        if dtype is not None:
            spec["dtype"] = _dtypes.declared(dtype)
        if shape is not None:
            spec["shape"] = _dtypes.declared_shape(shape)
        self._inputs[name] = spec
        return Placeholder(self, name)

    def model(self, model: str | Model) -> Callable[..., Step]:
        """A model, provider or pipeline. Each call adds a step, as `Model.__call__` does."""
        from ._model import Model

        if not isinstance(model, Model):
            _name("a model", model)
        return functools.partial(self._add_model, model)

    def collect(
        self,
        tensors: Mapping[str, Placeholder] | None = None,
        /,
        *,
        step: str | None = None,
        **named: Placeholder,
    ) -> Step:
        """Adds a step that joins each of these tensors from all parts of a stream."""
        joined = self._references(tensors, named)
        if not joined:
            raise InvalidRequest("expected at least one tensor to collect")
        name = self._step_name(step, "collect")
        self._steps[name] = {"collect": joined}
        return Step(self, name, list(joined))

    def outputs(
        self, tensors: Mapping[str, Placeholder] | None = None, /, **named: Placeholder
    ) -> None:
        """Adds outputs, under the names that callers see."""
        outputs = self._references(tensors, named)
        for name in outputs:
            if name in self._outputs:
                raise InvalidRequest(f"{self!r} has an output {name!r} already")
        self._outputs.update(outputs)

    def to_toml(self) -> str:
        """Its tables for `pillion.toml`."""
        table = f"pipelines.{_settings.key(self.name)}"
        return f"[{table}]\n{self._definition(f'{table}.steps', {})}"

    def __repr__(self) -> str:
        return f"Pipeline({self.name!r})"

    def _definition(self, steps_table: str, settings: Mapping[str, object]) -> str:
        if not self._outputs:
            raise InvalidRequest(f"{self!r} has no outputs; name them with its `outputs`")
        inputs = self._inputs if any(self._inputs.values()) else list(self._inputs)
        head = {"cache": self._cache, **settings, "inputs": inputs, "outputs": self._outputs}
        return f"{_settings.table(head)}\n[{steps_table}]\n{_settings.table(self._steps)}"

    def _add_model(
        self,
        model: str | Model,
        inputs: Mapping[str, Placeholder] | Placeholder | None = None,
        /,
        *,
        step: str | None = None,
        when: Placeholder | None = None,
        unless: Placeholder | None = None,
        otherwise: Mapping[str, Placeholder] | None = None,
        cache: str | int | None = None,
        **named: Placeholder,
    ) -> Step:
        if isinstance(inputs, Placeholder) and not isinstance(model, str):
            inputs = {model.inputs[0].name: inputs} if len(model.inputs) == 1 else inputs
        model_name = model if isinstance(model, str) else model.name
        name = self._step_name(step, model_name)
        try:
            keys = {
                "model": None if name == model_name else model_name,
                "inputs": self._references(inputs, named),
                "when": None if when is None else self._reference("when", when),
                "unless": None if unless is None else self._reference("unless", unless),
                "otherwise": self._references(otherwise, {}) or None,
                "cache": cache,
            }
        except InvalidRequest as error:
            raise InvalidRequest(f"step {name!r}: {error}") from None
        self._steps[name] = {key: value for key, value in keys.items() if value is not None}
        if isinstance(model, str):
            return Step(self, name, None)
        self._models.append(model)
        return Step(self, name, [spec.name for spec in model.outputs])

    def _step_name(self, given: str | None, hint: str) -> str:
        # A tensor is an input or STEP.OUTPUT, and must not read as both.
        taken = {*self._steps, *(name.partition(".")[0] for name in self._inputs)}
        if given is None:
            stem = re.sub(r"[^A-Za-z0-9_-]+", "_", hint)
            numbered = (f"{stem}_{number}" for number in itertools.count(2))
            return next(name for name in itertools.chain([stem], numbered) if name not in taken)
        if "." in _name("a step", given):
            raise InvalidRequest(f"a step's name cannot have a dot, got {given!r}")
        if given in taken:
            raise InvalidRequest(f"{self!r} has a step or an input called {given!r} already")
        return given

    def _references(self, tensors: object, named: Mapping[str, object]) -> dict[str, str]:
        tensors = {} if tensors is None else tensors
        if not isinstance(tensors, Mapping):
            raise InvalidRequest(f"expected placeholders by name, got {type(tensors).__name__}")
        for name in named:
            if name in tensors:
                raise InvalidRequest(f"{name!r} is given twice")
        return {
            _name("a tensor", name): self._reference(name, tensor)
            for name, tensor in {**tensors, **named}.items()
        }

    def _reference(self, role: str, tensor: object) -> str:
        if isinstance(tensor, Step):
            raise InvalidRequest(f"{role!r}: got all of {tensor!r}; pick an output with [NAME]")
        if not isinstance(tensor, Placeholder):
            raise InvalidRequest(f"{role!r}: expected a placeholder, got {type(tensor).__name__}")
        if tensor._pipeline is not self:
            raise InvalidRequest(f"{role!r}: {tensor!r} is from another pipeline than {self!r}")
        return tensor._name


def add_step(model: Model, inputs: Any, options: Mapping[str, Any]) -> Step:
    """To the pipeline that the arguments are from."""
    tensors = inputs.values() if isinstance(inputs, Mapping) else [inputs]
    for tensor in [*tensors, *options.values()]:
        if isinstance(tensor, (Placeholder, Step)):
            return tensor._pipeline._add_model(model, inputs, **options)
    raise InvalidRequest(
        f"calling {model!r} adds a step to a pipeline, and takes placeholders; "
        "to run it, use its `infer`"
    )


def _name(of: str, name: object) -> str:
    if not isinstance(name, str) or not name:
        raise InvalidRequest(f"expected the name of {of}, got {name!r}")
    return name
