"""What a session's `providers` ask of a GPU."""

from __future__ import annotations

import importlib
import os
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from . import options
from .description import CPU_PROVIDER, CUDA_PROVIDER

_GPU_PROVIDERS = (
    CUDA_PROVIDER,
    "MIGraphXExecutionProvider",
    "NvTensorRTRTXExecutionProvider",
    "ROCMExecutionProvider",
    "TensorrtExecutionProvider",
    "WebGpuExecutionProvider",
)


@dataclass(frozen=True)
class GpuRequest:
    """The part of `providers` that pillion heeds."""

    providers: tuple[str, ...]
    """Those for a GPU that come before the CPU's, which takes every node that is left."""
    uses_tf32: bool
    stream: int | None
    """The program's own, in which it would have had the model run."""

    def settings(self) -> dict[str, str]:
        """For the load of the shared model."""
        return {"precision": "tf32"} if self.uses_tf32 else {}

    def is_met_by(self, providers: list[str]) -> bool:
        """Any GPU will do."""
        return not self.providers or any(name in _GPU_PROVIDERS for name in providers)

    def session_class(self) -> Any:
        """onnxruntime's own, if this Python has a build with one of the providers."""
        try:
            available = importlib.import_module("onnxruntime").get_available_providers()
            module = importlib.import_module("onnxruntime.capi.onnxruntime_inference_collection")
        except ImportError:
            return None
        if not set(available) & set(self.providers):
            return None
        # `pillion run` has replaced it.
        return getattr(module.InferenceSession, "_real_class", module.InferenceSession)


def parse(providers: Any, provider_options: Any, sess_options: Any) -> GpuRequest:
    """Takes a session's arguments in each form that onnxruntime does."""
    given = [providers] if isinstance(providers, str) else providers
    chosen: dict[str, Any] = {}
    for at, provider in enumerate(given or options.providers(sess_options)):
        name, own = provider if isinstance(provider, (tuple, list)) else (provider, None)
        chosen.setdefault(name, provider_options[at] if at < len(provider_options or ()) else own)
    before_cpu = takewhile(lambda name: name != CPU_PROVIDER, chosen)
    for_gpu = tuple(name for name in before_cpu if name in _GPU_PROVIDERS)
    uses_tf32 = (
        CUDA_PROVIDER in for_gpu
        and str((chosen[CUDA_PROVIDER] or {}).get("use_tf32")).lower() not in ("0", "false")
        # With this, NVIDIA's libraries would have turned it off in process.
        and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"
    )
    streams = [int((chosen[name] or {}).get("user_compute_stream", 0)) for name in for_gpu]
    return GpuRequest(for_gpu, uses_tf32, next(filter(None, streams), None))
