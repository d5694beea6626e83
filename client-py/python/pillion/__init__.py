"""Client of the pillion inference daemon.

Tensors live in memory that the daemon maps too, and requests from many processes share batches:

    client = pillion.connect()
    model = client.load("model.onnx")
    result = model.infer({"x": array})
"""

from . import _native
from ._caller import TensorSpec
from ._client import Client, connect
from ._device import DeviceTensor
from ._errors import (
    Cancelled,
    DeadlineExceeded,
    Error,
    InvalidRequest,
    ModelError,
    NotFound,
    Overloaded,
    PermissionDenied,
    Unavailable,
)
from ._model import Model
from ._ort.session import InferenceSession
from ._pending import Pending
from ._pipeline import Pipeline
from ._placeholder import Placeholder, Step
from ._prepared import Prepared
from ._result import Result, Stats, StepStats
from ._sequence import Sequence
from ._stream import Stream

__version__: str = _native.VERSION
__all__ = [
    "Cancelled",
    "Client",
    "DeadlineExceeded",
    "DeviceTensor",
    "Error",
    "InferenceSession",
    "InvalidRequest",
    "Model",
    "ModelError",
    "NotFound",
    "Overloaded",
    "Pending",
    "PermissionDenied",
    "Pipeline",
    "Placeholder",
    "Prepared",
    "Result",
    "Sequence",
    "Stats",
    "Step",
    "StepStats",
    "Stream",
    "TensorSpec",
    "Unavailable",
    "connect",
]

# So that tracebacks and pickles name the public place.
for _name in __all__:
    globals()[_name].__module__ = __name__
