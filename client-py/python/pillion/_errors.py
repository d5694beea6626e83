class Error(Exception):
    """Any of pillion's errors. Its message says what was expected, what came, and what to do."""


class InvalidRequest(Error, ValueError):
    """The request is wrong, and would fail again."""


class NotFound(Error):
    """No such model, file or GPU."""


class Overloaded(Error):
    """A limit was reached. The request may succeed later."""


class DeadlineExceeded(Error, TimeoutError):
    """The request's timeout passed first."""


class Cancelled(Error):
    """The caller cancelled the request."""


class Unavailable(Error):
    """The daemon cannot be reached or is stopping, or the connection has ended."""


class PermissionDenied(Error):
    """The socket or a file is not open to this user."""


class ModelError(Error):
    """The model failed to load or to run."""
