"""What a session's `providers` ask of a GPU."""

from __future__ import annotations

import os
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from . import real, rules
from .asked import cannot_honour
from .description import CPU_PROVIDER, CUDA_PROVIDER

_MIGRAPHX_PROVIDER = "MIGraphXExecutionProvider"


@dataclass(frozen=True)
class GpuRequest:
    """The part of `providers` that pillion heeds."""

    providers: tuple[str, ...]
    """Those for a GPU that come before the CPU's, which takes every node that is left."""
    precision: str | None
    stream: int | None
    """The program's own, in which it would have had the model run."""
    unheeded: tuple[tuple[str, str], ...]
    """Options that may change answers, each after its provider."""

    def settings(self) -> dict[str, str]:
        """For the load of the shared model."""
        return {"precision": self.precision} if self.precision else {}

    def obstacle(self) -> str | None:
        """Why a shared model cannot do what these providers would do in process, if it cannot."""
        usable = real.providers() if self.unheeded else None
        return cannot_honour(
            f"{provider}'s {key}"
            for provider, key in self.unheeded
            if usable is None or provider in usable
        )

    def is_met_by(self, providers: list[str]) -> bool:
        """Any GPU will do."""
        return not self.providers or any(name in rules.GPU_PROVIDERS for name in providers)

    def session_class(self) -> Any:
        """onnxruntime's own, if this Python has a build with one of the providers."""
        return real.session_class() if set(real.providers() or ()) & set(self.providers) else None


def parse(providers: Any, provider_options: Any, added: list[Any]) -> GpuRequest:
    """Takes a session's arguments in each form that onnxruntime does. `added` are its options'."""
    given = [providers] if isinstance(providers, str) else providers
    chosen: dict[str, Any] = {}
    for at, provider in enumerate(given or added):
        name, own = provider if isinstance(provider, (tuple, list)) else (provider, None)
        own = provider_options[at] if at < len(provider_options or ()) else own
        chosen.setdefault(name, own or {})
    before_cpu = list(takewhile(lambda name: name != CPU_PROVIDER, chosen))
    for_gpu = tuple(name for name in before_cpu if name in rules.GPU_PROVIDERS)
    uses_tf32 = (
        CUDA_PROVIDER in for_gpu
        and _is_on(chosen[CUDA_PROVIDER].get("use_tf32", True))
        # With this, NVIDIA's libraries would have turned it off in process.
        and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"
    )
    uses_fp16 = _MIGRAPHX_PROVIDER in for_gpu and _is_on(
        chosen[_MIGRAPHX_PROVIDER].get("migraphx_fp16_enable", False)
    )
    precision = "fp16" if uses_fp16 else "tf32" if uses_tf32 else None
    streams = [int(chosen[name].get("user_compute_stream", 0)) for name in for_gpu]
    unheeded = tuple(
        (name, key)
        for name in (*before_cpu, CPU_PROVIDER)
        for key, value in chosen.get(name, {}).items()
        if key not in rules.PROVIDER_OPTIONS and key != rules.HEEDED_PROVIDER_OPTIONS.get(name)
        if key not in rules.PROVIDER_SWITCHES or _is_on(value)
    )
    return GpuRequest(for_gpu, precision, next(filter(None, streams), None), unheeded)


def _is_on(value: object) -> bool:
    return str(value).lower() not in ("0", "false")
