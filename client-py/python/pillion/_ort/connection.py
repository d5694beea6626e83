"""The one connection that a process's sessions share."""

from __future__ import annotations

import contextlib
import os
import subprocess
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from .._client import Client, open_client
from .._errors import Unavailable

_SECONDS_FOR_A_RESTART = 10
_PROGRAM_VARIABLE = "PILLION_RUN_PROGRAM"
# Only the error of a call whose connection was lost under it has these words.
_INTERRUPTED = "the next call reconnects"
_T = TypeVar("_T")

_clients: dict[str | None, Client] = {}
_connecting = threading.Lock()


def current_client(socket: str | None) -> Client:
    """An open connection, which is a new one after a fork."""
    known = _clients.get(socket)
    if known is not None and known._native.is_open():
        return known
    with _connecting:
        if _clients.get(socket) is known:
            # Where `pillion run` has started the daemon, no other will come.
            wait = 0 if _starter(socket) else _SECONDS_FOR_A_RESTART
            _clients[socket] = open_client(socket, None, 0 if known is None else wait, wait)
        return _clients[socket]


def try_again(
    failure: Unavailable, socket: str | None, call: Callable[[bool], _T], may_resend: bool
) -> _T:
    """Repeats a call that met no daemon or lost it. `call` is told whether it has been sent before.

    One that was interrupted is sent once more. A daemon of `pillion run`'s is started again.
    """
    starter, is_resent = _starter(socket), False
    deadline = time.monotonic() + _SECONDS_FOR_A_RESTART
    while True:
        if _INTERRUPTED in str(failure):
            if is_resent or not may_resend:
                raise failure
            is_resent = True
        elif not starter or time.monotonic() > deadline:
            raise failure
        if starter:
            _start_daemon(starter)
        try:
            return call(is_resent)
        except Unavailable as error:
            failure = error


def _starter(socket: str | None) -> str | None:
    return os.environ.get(_PROGRAM_VARIABLE) if socket is None else None


def _start_daemon(program: str) -> None:
    """Does nothing where one listens. If it fails, so does the next call."""
    command, nothing = [program, "run", "--", program, "--version"], subprocess.DEVNULL
    with contextlib.suppress(OSError):
        subprocess.run(command, stdin=nothing, stdout=nothing, stderr=nothing)
    time.sleep(0.05)


def _replace_lock() -> None:
    # The thread that held it does not exist in the child.
    global _connecting
    _connecting = threading.Lock()


os.register_at_fork(after_in_child=_replace_lock)
