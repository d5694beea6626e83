"""Notes what a program asks of onnxruntime, which shows neither its seed nor what options add."""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_ADD_ENTRIES = ("add_run_config_entry", "add_session_config_entry")
_CHOOSE_PROVIDERS = ("add_provider", "add_provider_for_devices", "set_provider_selection_policy")
_HAVE_SET_SEED = (
    "onnxruntime",
    "onnxruntime.capi._pybind_state",
    "onnxruntime.capi.onnxruntime_pybind11_state",
)


@dataclass
class Notes:
    """What has been added to one object of options."""

    kind: type
    entries: dict[str, str] = field(default_factory=dict)
    calls: list[tuple[str, tuple[Any, ...], dict[str, Any]]] = field(default_factory=list)
    """Of all other methods, with their arguments."""
    providers: list[Any] = field(default_factory=list)
    """As a session's argument `providers` has them."""


may_be_seeded = False
"""Whether `set_seed` has been called, or could have been unseen."""

_notes: weakref.WeakKeyDictionary[Any, Notes] = weakref.WeakKeyDictionary()
_watched: set[type] = set()


def notes(options: Any) -> Notes | None:
    """`None` for options that were made unseen, and for anything that is no options."""
    try:
        return _notes.get(options)
    except TypeError:
        return None


def start(*, is_just_imported: bool = False) -> None:
    """Watches onnxruntime from now on, if it has been imported."""
    global may_be_seeded
    package = sys.modules.get("onnxruntime")
    kinds = [getattr(package, name, None) for name in ("SessionOptions", "RunOptions")]
    unwatched = [kind for kind in kinds if isinstance(kind, type) and kind not in _watched]
    for kind in unwatched:
        watch_class(kind)
    if unwatched:
        may_be_seeded = True
        for module in map(sys.modules.get, _HAVE_SET_SEED):
            if module is not None and "set_seed" in vars(module):
                vars(module)["set_seed"] = _noting_seed(module.set_seed)
    if is_just_imported:
        may_be_seeded = False


def watch_class(kind: type) -> None:
    """Notes every method that does more than read, so that none of a later release slips by."""
    _watched.add(kind)
    public = [name for name in dir(kind) if not name.startswith(("_", "get_", "has_"))]
    for name in ("__init__", *public):
        if callable(method := getattr(kind, name)):
            setattr(kind, name, _noting(kind, name, method))


def _noting(kind: type, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def noted(options: Any, *arguments: Any, **keywords: Any) -> Any:
        result = method(options, *arguments, **keywords)
        if name == "__init__":
            # A subclass may have no hash, and then stays unseen.
            with contextlib.suppress(TypeError):
                _notes[options] = Notes(kind)
        elif (known := notes(options)) is None:
            pass
        elif name in _ADD_ENTRIES:
            key, value = (it.decode() if isinstance(it, bytes) else it for it in arguments)
            known.entries[key] = value
        else:
            known.calls.append((name, arguments, keywords))
            known.providers += _chosen_providers(*arguments) if name in _CHOOSE_PROVIDERS else []
        return result

    return noted


def _noting_seed(set_seed: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(set_seed)
    def noted(*arguments: Any) -> Any:
        global may_be_seeded
        may_be_seeded = True
        return set_seed(*arguments)

    return noted


def _chosen_providers(choice: Any, provider_options: Any = None) -> list[Any]:
    if isinstance(choice, str):
        return [(choice, provider_options)]
    if isinstance(choice, Sequence):
        return [(device.ep_name, provider_options) for device in choice[:1]]
    prefers_gpu = choice.name in ("PREFER_GPU", "MAX_PERFORMANCE")
    return list(sys.modules["onnxruntime"].get_available_providers()) if prefers_gpu else []


class _Finder:
    """For a program that imports onnxruntime after pillion."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "onnxruntime":
            return None
        finders: list[Any] = sys.meta_path
        later = (it for it in finders[finders.index(self) + 1 :] if hasattr(it, "find_spec"))
        spec: Any = next(filter(None, (it.find_spec(name, path, target) for it in later)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec)
        return spec  # type: ignore[no-any-return]


class _Loader:
    def __init__(self, spec: Any) -> None:
        self._spec, self._inner = spec, spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._inner
        self._inner.exec_module(module)
        start(is_just_imported=True)


start()
if "onnxruntime" not in sys.modules:
    sys.meta_path.insert(0, _Finder())
