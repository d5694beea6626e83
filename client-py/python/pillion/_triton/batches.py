"""Serves a model that is not decoupled: takes each batch apart, and joins its responses."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Mapping
from typing import Any, Union

import numpy as np

from .. import Error, InvalidRequest, ModelError
from .arrays import Data, keepable, on_host, rows_of
from .instance import Instance
from .mailbox import Mailbox, Outputs
from .offers import Offers
from .request import arrived_parameters
from .signature import Signature
from .tensor import Tensor

Inputs = Mapping[str, Data]
# With its parameters, as JSON.
Request = tuple[Inputs, str]
Outcome = Union[Outputs, Error]

_LARGEST_BATCH = 65_536
_LONGEST_WAIT_US = 60_000_000
# In seconds. The daemon tries a failed batch's requests again at once, one after another.
_TIME_TO_CLAIM = 1


def serve_batches(
    instance: Instance,
    signature: Signature,
    config: Mapping[str, Any],
    offers: Offers,
    cache_bytes: int,
) -> None:
    batches, settings = _Batches(instance, signature, offers.gpu), {}
    if cache_bytes and config.get("response_cache", {}).get("enable"):
        settings["cache"] = f"{cache_bytes} B"

    def answer_one(**inputs: Data) -> Outputs:
        return batches.answer(inputs, [])

    def answer_several(out: Any, **inputs: Data) -> Outputs:
        return batches.answer(inputs, out.request_rows)

    rows = wait = 0
    if signature.sequences is not None:
        rows, wait = signature.sequences.full_batch, signature.sequences.wait_us
    elif "dynamic_batching" in config:
        rows, wait = signature.max_rows, config["dynamic_batching"]["max_queue_delay_microseconds"]
    # An input of that name would hide the provider's own `out`, which tells the requests apart.
    if rows > 0 and "out" not in signature.inputs:
        offer = offers.add(
            answer_several,
            max_batch=min(rows, _LARGEST_BATCH),
            max_wait=f"{min(wait, _LONGEST_WAIT_US)}us" if wait else None,
            whole_requests=True,
            **settings,
        )
    else:
        offer = offers.add(answer_one, **settings)
    if offer is not None:
        offer.serve()


class _Batches:
    def __init__(self, instance: Instance, signature: Signature, gpu: str | None) -> None:
        self._instance, self._signature, self._gpu = instance, signature, gpu
        # A sequence's request must never run twice, and no two have the same parameters.
        self._may_repeat = signature.sequences is None
        self._unclaimed = _Unclaimed(_TIME_TO_CLAIM if self._may_repeat else math.inf)

    def answer(self, inputs: Inputs, rows: list[int]) -> Outputs:
        if len(rows) < 2:
            return self._answer_alone((inputs, arrived_parameters(1)[0]))
        self._unclaimed.keep([], [])
        pieces = (
            {name: rows_of(data, end - count, count) for name, data in inputs.items()}
            for count, end in zip(rows, itertools.accumulate(rows))
        )
        requests: list[Request] = list(zip(pieces, arrived_parameters(len(rows))))
        outcomes, went_well = self._execute(requests)
        joined = _join(outcomes, rows)
        if joined is not None:
            return joined
        # An exception may be another request's fault, so those that it failed do run again.
        keeps_all = went_well or not self._may_repeat
        kept = [at for at, it in enumerate(outcomes) if keeps_all or not isinstance(it, Error)]
        self._unclaimed.keep([requests[at] for at in kept], [outcomes[at] for at in kept])
        raise ModelError("the requests of this batch must be answered one by one")

    def _answer_alone(self, request: Request) -> Outputs:
        self._signature.check_rows(request[0])
        outcome = self._unclaimed.claim(request)
        if outcome is None:
            [outcome], _ = self._execute([request])
        if isinstance(outcome, Error):
            raise outcome
        return outcome

    def _execute(self, requests: list[Request]) -> tuple[list[Outcome], bool]:
        signature, jobs = self._signature, []
        for inputs, parameters in requests:
            copies = {name: keepable(data) for name, data in inputs.items()}
            jobs.append((signature.to_model(copies), parameters, Mailbox()))

        def export(tensors: list[Tensor], is_returned: bool) -> Outputs:
            # A lone request's outputs are copied before the model runs again.
            stays_on = self._gpu if is_returned and len(jobs) == 1 else None
            return signature.from_model(tensors, stays_on)

        went_well = self._instance.execute(jobs, export)
        return [_outcome_of(mailbox) for _, _, mailbox in jobs], went_well


class _Unclaimed:
    """The outcomes of a batch that could not be answered as one, so that none is computed twice.

    The daemon asks for each again, and only its contents tell which it is. Each is given out once.
    """

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._waiting: list[tuple[object, Outcome]] = []
        self._last_use = 0.0

    def keep(self, requests: list[Request], outcomes: list[Outcome]) -> None:
        self._waiting = list(zip(map(_contents, requests), outcomes))
        self._last_use = time.monotonic()

    def claim(self, request: Request) -> Outcome | None:
        if not self._waiting or time.monotonic() > self._last_use + self._patience:
            self._waiting = []
            return None
        contents = _contents(request)
        for at, (known, outcome) in enumerate(self._waiting):
            if known == contents:
                # Those before it were cancelled, or went to another instance.
                del self._waiting[: at + 1]
                self._last_use = time.monotonic()
                return outcome
        return None


def _contents(request: Request) -> object:
    inputs, parameters = request
    return parameters, [
        (array.shape, array.tolist() if array.dtype == object else array.tobytes())
        for array in map(on_host, inputs.values())
    ]


def _outcome_of(mailbox: Mailbox) -> Outcome:
    try:
        return next(iter(mailbox))
    except (InvalidRequest, ModelError) as error:
        return error.with_traceback(None)


def _join(outcomes: list[Outcome], rows: list[int]) -> Outputs | None:
    """None unless dividing it by rows gives each request just its own response."""
    answers = [outcome for outcome in outcomes if not isinstance(outcome, Error)]
    if len(answers) < len(outcomes):
        return None
    for name, first in answers[0].items():
        if any(it[name].shape != (count, *first.shape[1:]) for it, count in zip(answers, rows)):
            return None
    return {name: np.concatenate([on_host(it[name]) for it in answers]) for name in answers[0]}
