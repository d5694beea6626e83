"""What is shared and what stays in process. The library for the C API reads the same file.

An option that none of these lists is never passed over.
"""

from __future__ import annotations

import json
import pkgutil

_RULES = json.loads(pkgutil.get_data(__name__, "rules.json") or b"")

# These are known only to tune.
SESSION_OPTIONS: set[str] = set(_RULES["session_options"])
SESSION_ENTRIES: set[str] = set(_RULES["session_entries"])
SESSION_KEYWORDS: set[str] = set(_RULES["session_keywords"])
RUN_OPTIONS: set[str] = set(_RULES["run_options"])
RUN_ENTRIES: set[str] = set(_RULES["run_entries"])
PROVIDER_OPTIONS: set[str] = set(_RULES["provider_options"])

DEFAULT_SESSION_ENTRIES: dict[str, str] = _RULES["default_session_entries"]
"""With these values, they ask for what a shared model does anyway."""
PROVIDER_SWITCHES: set[str] = set(_RULES["provider_switches"])
"""These change answers, but are off by default, and may be given as off."""
ONLY_IN_PROCESS: list[str] = _RULES["only_in_process"]
"""These change no answer, but an unchanged program expects their effect."""

# These become settings of the shared model.
HEEDED: set[str] = set(_RULES["heeded"])
HEEDED_PROVIDER_OPTIONS: dict[str, str] = _RULES["heeded_provider_options"]
LEVELS: dict[str, str] = _RULES["levels"]
MOST_THREADS: int = _RULES["most_threads"]

GPU_PROVIDERS: list[str] = _RULES["gpu_providers"]
GPU_ENGINES: dict[str, str] = _RULES["gpu_engines"]
"""The provider that matches each of the daemon's engines for a GPU."""
