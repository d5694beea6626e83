"""The one connection that a process's sessions share."""

from __future__ import annotations

import os
import threading

from .._client import Client, open_client

_SECONDS_FOR_A_RESTART = 10

_clients: dict[str | None, Client] = {}
_connecting = threading.Lock()


def current_client(socket: str | None) -> Client:
    """An open connection, which is a new one after a fork."""
    known = _clients.get(socket)
    if known is not None and known._native.is_open():
        return known
    with _connecting:
        if _clients.get(socket) is known:
            timeout = 0 if known is None else _SECONDS_FOR_A_RESTART
            _clients[socket] = open_client(socket, None, timeout, _SECONDS_FOR_A_RESTART)
        return _clients[socket]


def _replace_lock() -> None:
    # The thread that held it does not exist in the child.
    global _connecting
    _connecting = threading.Lock()


os.register_at_fork(after_in_child=_replace_lock)
