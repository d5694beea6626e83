"""Serves a decoupled model: each request is a stream of what its sender sends."""

from __future__ import annotations

import queue
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from .._offer import Offer
from .arrays import Data
from .instance import Instance, Job
from .mailbox import Mailbox, Outputs
from .offers import Offers
from .request import arrived_parameters
from .signature import Signature

# An offer's thread waits for one stream's next part, so the name is offered so many times.
_MOST_OFFERS = 32
# The daemon takes 256 for a name, and during a reload the old processes still have theirs.
_OFFERS_OF_ALL_INSTANCES = 128
_TIME_TO_WITHDRAW = 1


def serve_streams(
    instance: Instance, signature: Signature, config: Mapping[str, Any], offers: Offers
) -> None:
    # At most one for each offer, whose thread then waits for the first part. None ends the loop.
    arrivals: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
    unfinished: set[Mailbox] = set()
    errors: list[BaseException] = []

    def stream(**inputs: Data) -> Iterator[Outputs]:
        signature.check_rows(inputs)
        mailbox = Mailbox()
        unfinished.add(mailbox)
        try:
            if offers.stopped.is_set():
                mailbox.cancel("the model is stopping")
            arrivals.put((signature.to_model(inputs), arrived_parameters(1)[0], mailbox))
            yield from mailbox
        finally:
            unfinished.discard(mailbox)
            mailbox.discard()

    def serve(offer: Offer) -> None:
        try:
            offer.serve()
        except BaseException as error:
            errors.append(error)
            offers.stop()

    def cancel_at_the_end() -> None:
        offers.stopped.wait()
        for mailbox in unfinished.copy():
            mailbox.cancel("the model is stopping")
        arrivals.put(None)

    threading.Thread(target=cancel_at_the_end, daemon=True).start()
    made = [offers.add(stream) for _ in range(_count_offers(config))]
    threads = [threading.Thread(target=serve, args=(it,), daemon=True) for it in made if it]
    for thread in threads:
        thread.start()
    while (arrival := arrivals.get()) is not None:
        if not arrival[2].is_cancelled:
            instance.execute([arrival], lambda tensors, _: signature.from_model(tensors))
    for thread in threads:
        thread.join(_TIME_TO_WITHDRAW / len(threads))
    if errors:
        raise errors[0]


def _count_offers(config: Mapping[str, Any]) -> int:
    groups = config.get("instance_group", [])
    instances = sum(max(1, it.get("count", 1)) * max(1, len(it.get("gpus", []))) for it in groups)
    return max(1, min(_MOST_OFFERS, _OFFERS_OF_ALL_INSTANCES // max(1, instances)))
