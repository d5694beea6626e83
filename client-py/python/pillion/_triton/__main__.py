"""The life of one instance: start, tell the daemon how that went, serve, and finalize."""

from __future__ import annotations

import contextlib
import io
import json
import logging
import os
import select
import stat
import sys
from typing import Any

from .. import Error, connect
from . import log, process
from .batches import serve_batches
from .completion import KEPT, complete
from .instance import Instance, import_model
from .offers import Offers
from .signature import Signature
from .streams import serve_streams
from .warmup import warm_up

_LONGEST_REPORT = 1 << 20
_LONGEST_ERROR = 4000
_PAUSE_MS = 50


def main() -> int:
    pipe = _take_pipe()
    with contextlib.ExitStack() as cleanup:
        try:
            task = json.loads(os.environ["PILLION_TRITON_MODEL"])
            process.name, process.folder = task["offer"], os.path.dirname(task["file"])
            process.gpu_api = task["gpu_api"]
            process.client = client = connect(name=task["offer"], timeout=5)
            model_class = import_model(task["file"])
            config = complete(model_class, task["config"])
            signature = Signature(config)
            instance = Instance(model_class, _arguments(task, config), signature)
            cleanup.callback(instance.finalize)
            warm_up(instance, signature, config, task["folder"])
            offers = Offers(client, task["offer"], signature, task["inputs_on"])
            _report(pipe, {"config": {key: config[key] for key in KEPT if key in config}})
            _await_turn(pipe, offers)
        except (Exception, SystemExit) as error:
            log.exception("it cannot start", error)
            _report(pipe, {"error": log.describe(error)[:_LONGEST_ERROR]})
            return 1
        try:
            if signature.is_decoupled:
                serve_streams(instance, signature, config, offers)
            else:
                serve_batches(instance, signature, config, offers, task["cache_bytes"])
        except Error as error:
            log.Logger.log_error(f"it cannot be served: {error}")
            return 1
    return 0


def _arguments(task: dict[str, Any], config: dict[str, Any]) -> dict[str, str]:
    return {
        "model_config": json.dumps(config),
        "model_instance_kind": task["kind"],
        "model_instance_name": task["instance"],
        "model_instance_device_id": str(task["device_id"]),
        "model_repository": task["folder"],
        "model_version": str(task["version"]),
        "model_name": task["name"],
    }


def _take_pipe() -> int:
    """It comes as standard input, where the model and its children must not find it."""
    pipe = os.dup(0)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    return pipe


def _report(pipe: int, outcome: dict[str, Any]) -> None:
    line = json.dumps(outcome).encode() + b"\n"
    if len(line) > _LONGEST_REPORT:
        raise process.Refusal(f"its completed config has {len(line)} bytes, and the limit is 1 MiB")
    # There is none when the process is started again.
    if _is_pipe(pipe):
        with contextlib.suppress(BrokenPipeError), open(pipe, "wb", closefd=False) as file:
            file.write(line)


def _await_turn(pipe: int, offers: Offers) -> None:
    """The daemon closes its end once the processes that this one replaces have left."""
    closing = select.poll()
    closing.register(pipe, 0)
    while _is_pipe(pipe) and not offers.stopped.is_set() and not closing.poll(_PAUSE_MS):
        pass
    os.close(pipe)


def _is_pipe(descriptor: int) -> bool:
    return stat.S_ISFIFO(os.fstat(descriptor).st_mode)


if __name__ == "__main__":
    # The model's own exceptions are logged here, and an error response is no event.
    logging.getLogger("pillion.provider").disabled = True
    # The daemon may have to kill it, and what the model has printed is in the log by then.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    status = 1
    try:
        status = main()
    except BaseException as error:
        log.exception("it ends", error)
    finally:
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        # A thread that the model has left running must not keep the process alive.
        os._exit(status)
