"""What docs/performance.md and README.md show of a run's figures.

A figure's name starts with that of the case which records it.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

ABSENT = "not measured"
PLOT = "latency-against-load.svg"


@dataclass(frozen=True)
class Figure:
    """`ratio` is pillion's figure over the peer's, if the case found that round by round."""

    pillion: float
    peer: float | None = None
    ratio: float | None = None


@dataclass(frozen=True)
class Unit:
    """`scale` takes a recorded figure to this unit."""

    suffix: str
    scale: float = 1
    more_is_better: bool = False

    def show(self, value: float) -> str:
        return f"{number(value * self.scale)}{self.suffix}"


RATE = Unit("/s", more_is_better=True)
MICROS, MILLIS, SECONDS, MIB = Unit(" µs"), Unit(" ms"), Unit(" s"), Unit(" MiB")
MICROS_AS_MILLIS = Unit(" ms", 1e-3)

# What is measured, the figure's name, and its unit.
Row = tuple[str, str, Unit]

UNCHANGED: list[Row] = [
    ("8 processes, MiniLM, 8 tokens", "text.short", RATE),
    ("4 processes, MiniLM, 5 to 40 tokens", "text.mixed", RATE),
    ("8 `rapidocr` workers, pictures", "ocr.rate", RATE),
    ("their memory", "ocr.memory", MIB),
    ("16 VAD processes beside Piper, p99", "voice.p99", MILLIS),
    ("Piper's sentences", "voice.piper", RATE),
    ("one `Add`, Python", "python.run", MICROS),
    ("one `Add`, C API", "c-api.run", MICROS),
    ("a 12.8 MB input", "rows.private", MILLIS),
    ("the same, moved to shared memory", "rows.shared", MILLIS),
    ("Kokoro-82M's first answer", "loads.new", SECONDS),
    ("the same, loaded before", "loads.seen", SECONDS),
]
STREAMS = {
    "own": "own sessions",
    "by-hand": "own sessions, batched by hand",
    "threads": "`pillion run`, a thread per stream",
    "sequences": "sequences",
    "prepared": "sequences, prepared",
}
EIGHT_PROCESSES: list[Row] = [
    ("calls", "sessions.default.rate", RATE),
    ("p99", "sessions.default.p99", MICROS_AS_MILLIS),
    ("memory", "sessions.default.memory", MIB),
    ("calls, tuned", "sessions.tuned.rate", RATE),
    ("memory, tuned", "sessions.tuned.memory", MIB),
    ("CPU per call, light load", "load.cpu", MICROS_AS_MILLIS),
]
ONE_CALLER: list[Row] = [
    ("no-op by ring", "noop.ring", MICROS),
    ("no-op by socket", "noop.socket", MICROS),
    ("MiniLM, 8 tokens", "minilm.8", MICROS_AS_MILLIS),
    ("MiniLM, 128 tokens", "minilm.128", MICROS_AS_MILLIS),
    ("ResNet-18", "resnet.call", MICROS_AS_MILLIS),
    ("summing 32 MiB", "sum.call", MICROS_AS_MILLIS),
]
TRITON: list[Row] = [
    ("no-op by ring", "triton.ring", MICROS),
    ("no-op by socket", "triton.socket", MICROS),
    ("no-op from Python", "triton.python", MICROS),
    ("no-ops, 8 in flight", "triton.several", RATE),
    ("pipeline of three Python steps", "pipeline.triton", MICROS),
    ("HTTP, 16 bytes", "gateway.http.small.p50_us", MICROS),
    ("HTTP, 602 KB", "gateway.http.image.p50_us", MICROS),
    ("HTTP, 8 in flight", "gateway.http.small.per_second", RATE),
    ("gRPC, 16 bytes", "gateway.grpc.small.p50_us", MICROS),
    ("gRPC, 602 KB", "gateway.grpc.image.p50_us", MICROS),
    ("gRPC, 8 in flight", "gateway.grpc.small.per_second", RATE),
]
FLOODS = {"none": "nobody", "minilm": "a flood of MiniLM", "ocr_cls": "a flood of another model"}
HEADLINE: list[Row] = [
    ("8 unchanged processes of MiniLM, against their own sessions", "text.short", RATE),
    ("8 unchanged OCR workers' memory, against the same", "ocr.memory", MIB),
    ("64 streams of Silero VAD as sequences, against the same", "streams.sequences.rate", RATE),
    ("one caller of ResNet-18, against a call in process", "resnet.call", MICROS_AS_MILLIS),
    ("a 12.8 MB input that must be copied, against the same", "rows.private", MILLIS),
    ("a prepared call that computes nothing, against Triton", "triton.ring", MICROS),
]


def number(value: float) -> str:
    """To three significant digits."""
    rounded = float(f"{value:.3g}")
    places = 2 - math.floor(math.log10(abs(rounded))) if rounded else 0
    return f"{rounded:,.{max(0, places)}f}"


def comparison(figure: Figure, unit: Unit) -> str:
    """Says who wins, so that a reader need not know which way a ratio goes. Losses stand out."""
    assert figure.peer
    ratio = figure.ratio or figure.pillion / figure.peer
    times = number(max(ratio, 1 / ratio))
    # Where the rounds' ratios and the medians disagree on the winner, noise has decided.
    if times == number(1) or (ratio > 1) != (figure.pillion > figure.peer):
        return "level"
    return f"{times}x better" if (ratio > 1) == unit.more_is_better else f"**{times}x worse**"


def table(heading: list[str], rows: list[list[str]]) -> str:
    """Figures are set to the right."""
    first, *rest = (f"| {' | '.join(cells)} |" for cells in [heading, *rows])
    return "\n".join([first, "|---|" + "--:|" * (len(heading) - 1), *rest])


@dataclass
class Tables:
    """Lays out one run. `absent` collects the figures that were wanted, and that it lacks."""

    figures: Mapping[str, Figure]
    absent: set[str] = field(default_factory=set)

    def _find(self, name: str) -> Figure | None:
        if name not in self.figures:
            self.absent.add(name)
        return self.figures.get(name)

    def _one(self, name: str, unit: Unit) -> str:
        figure = self._find(name)
        return unit.show(figure.pillion) if figure else ABSENT

    def _sides(self, name: str, unit: Unit) -> list[str]:
        if not (figure := self._find(name)) or not figure.peer:
            return ["", "", ABSENT]
        return [unit.show(figure.peer), unit.show(figure.pillion), comparison(figure, unit)]

    def _against(self, peer: str, rows: list[Row]) -> str:
        cells = [[label, *self._sides(name, unit)] for label, name, unit in rows]
        return table(["case", peer, "pillion", "result"], cells)

    def _delays(self, name: str) -> list[str]:
        return [self._one(f"{name}.{it}", MILLIS) for it in ("p50", "p99")]

    def _streams(self) -> str:
        rows = [
            [label, *self._sides(f"streams.{way}.rate", RATE)[1:], *self._delays(f"streams.{way}")]
            for way, label in STREAMS.items()
        ]
        rows[0][2] = ""
        return table(["way", "chunks", "result", "p50", "p99"], rows)

    def _floods(self) -> str:
        rows = [[label, *self._delays(f"flood.{model}")] for model, label in FLOODS.items()]
        return table(["beside", "p50", "p99"], rows)

    def _costs(self) -> str:
        rows: list[Row] = [
            ("from `kill -9` to MiniLM's next answer", "restart.minilm", MILLIS),
            ("of which loading it", "restart.minilm.load", MILLIS),
            ("an idle daemon with no model", "idle.empty", MIB),
            ("a further built-in step of a pipeline", "pipeline.built-in", MICROS),
            ("a further step in a Rust provider", "pipeline.provider", MICROS),
        ]
        return table(["case", "pillion"], [[row[0], self._one(*row[1:])] for row in rows])

    def page(self, setting: str, has_plot: bool) -> dict[str, str]:
        """The blocks of docs/performance.md."""
        plot = f"\n\n![Latency against load]({PLOT})" if has_plot else ""
        return {
            "setting": setting,
            "unchanged": self._against("alone", UNCHANGED),
            "streams": self._streams(),
            "processes": self._against("own sessions", EIGHT_PROCESSES) + plot,
            "caller": self._against("peer", ONE_CALLER),
            "triton": self._against("Triton", TRITON),
            "flood": self._floods(),
            "costs": self._costs(),
        }

    def readme(self, machine: str) -> dict[str, str]:
        """The block of README.md."""
        where = f"On {machine}, with ONNX Runtime on the CPU:"
        return {"headline": f"{where}\n\n{self._against('other', HEADLINE)}"}
