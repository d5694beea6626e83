"""What a model can reach from anywhere. A process runs one instance, so there is one of each."""

from __future__ import annotations

from .. import Client

name = "model.py"
folder = ""
client: Client
# "hip" or "cuda", if it runs on a GPU.
gpu_api: str | None = None
is_initialized = False


class Refusal(Exception):
    """A reason not to serve the model, whose message needs no type or line beside it."""
