"""How a case hands its figures to tests/bench/report/run.py, which says what they are."""

import json
import os

# A quick run only shows that a case works.
IS_QUICK = bool(os.environ.get("PILLION_BENCH_QUICK"))


def record(
    name: str, pillion: float, peer: float | None = None, ratio: float | None = None
) -> None:
    """`ratio` is pillion's figure over the peer's, if that was found round by round."""
    if path := os.environ.get("PILLION_BENCH_FIGURES"):
        figure = {"name": name, "pillion": pillion, "peer": peer, "ratio": ratio}
        with open(path, "a") as file:
            print(json.dumps(figure), file=file)
