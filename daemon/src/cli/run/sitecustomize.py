"""Written by `pillion run`: gives onnxruntime pillion's session, once the program imports it.

Every Python under the command starts with this, so it imports little and uses no new syntax.
"""

import importlib
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType


def _install(module_name: str, *arguments: ModuleType) -> None:
    try:
        pillion = importlib.import_module("pillion")
        # A folder of that name imports too.
        if not hasattr(pillion, "InferenceSession"):
            raise ImportError(f"{pillion!r} has no InferenceSession")
    except ImportError as cause:
        raise ImportError(
            f"under `pillion run`, onnxruntime needs the pillion package, which {sys.executable} "
            f"cannot import ({cause}); install it for that Python"
        ) from cause
    importlib.import_module(f"pillion._ort.{module_name}").install(*arguments)


class _AdoptingLoader:
    """Loads the real package, and then replaces its session."""

    def __init__(self, loader: object) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = module.__spec__.loader = self._loader  # type: ignore[assignment, union-attr]
        self._loader.exec_module(module)  # type: ignore[attr-defined]
        _install("adopted")


class _StandInLoader:
    """Makes a package where none is installed."""

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        _install("stand_in", module)


class _Finder:
    """Comes first on `sys.meta_path`, and answers for onnxruntime only."""

    def find_spec(self, name: str, path: None = None, target: None = None) -> "ModuleSpec | None":
        if name != "onnxruntime":
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:  # type: ignore[arg-type]
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            # One with no origin is a mere folder of that name.
            if spec is not None and spec.origin is not None:
                spec.loader = _AdoptingLoader(spec.loader)  # type: ignore[assignment]
                return spec
        spec = ModuleSpec(name, _StandInLoader(), origin="pillion", is_package=True)  # type: ignore[arg-type]
        return spec


def _run_hidden_sitecustomize() -> None:
    """Runs the one that Python would have found without this one."""
    paths = [os.path.abspath(path) for path in sys.path]
    later = paths[paths.index(os.path.dirname(os.path.abspath(__file__))) + 1 :]
    spec = PathFinder.find_spec("sitecustomize", later)
    if spec is not None and spec.loader is not None:
        from importlib.util import module_from_spec

        module = sys.modules["sitecustomize"] = module_from_spec(spec)
        spec.loader.exec_module(module)


sys.meta_path.insert(0, _Finder())  # type: ignore[arg-type]
_run_hidden_sitecustomize()
