"""The statuses that both servers give, and those where pillion differs on purpose."""

from typing import NamedTuple


class Status(NamedTuple):
    http: int
    grpc: str


INVALID = Status(400, "INVALID_ARGUMENT")
EXISTS = Status(400, "ALREADY_EXISTS")
UNAUTHENTICATED = Status(401, "UNAUTHENTICATED")
DENIED = Status(403, "PERMISSION_DENIED")
NOT_FOUND = Status(404, "NOT_FOUND")
INTERNAL = Status(500, "INTERNAL")
UNSUPPORTED = Status(501, "UNIMPLEMENTED")
UNAVAILABLE = Status(503, "UNAVAILABLE")

# Triton calls these mistakes of the caller internal errors, which invites a retry.
MALFORMED_JSON = {"triton": INTERNAL, "pillion": INVALID}
NO_SUCH_KEY = {"triton": INTERNAL, "pillion": INVALID}
OUTPUT_PLACE_TOO_SMALL = {"triton": INTERNAL, "pillion": INVALID}
LOAD_OF_UNKNOWN_MODEL = {"triton": INTERNAL, "pillion": NOT_FOUND}

# From a model.py, these would read as a missing model or a busy daemon.
MODEL_SAYS_NOT_FOUND = {"triton": NOT_FOUND, "pillion": INTERNAL}
MODEL_SAYS_UNAVAILABLE = {"triton": UNAVAILABLE, "pillion": INTERNAL}
