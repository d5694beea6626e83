class Error(Exception):
    """Any of pillion's errors. Its message says what was expected, what came, and what to do."""


class InvalidRequest(Error, ValueError):
    """The request is wrong, and would fail again."""


class NotFound(Error):
    """No such model, file or GPU."""


class Overloaded(Error):
    """A limit was reached. The request may succeed later."""


class DeadlineExceeded(Error, TimeoutError):
    """The request's timeout passed first, or could not have been met."""


class Cancelled(Error):
    """The caller cancelled the request, or a later `latest_only` request replaced it."""


class Unavailable(Error):
    """The daemon or a provider is gone, the connection has ended, or a program is not compiled."""


class PermissionDenied(Error):
    """This user may not open the socket or a file, lacks a right, or is quarantined."""


class ModelError(Error):
    """The model failed to load or to run."""
