"""`make bench`: runs the cases, and writes their figures into docs/performance.md and README.md.

Only a whole run of a release build writes those pages, so they never mix two machines or builds.
Named cases only print. Each case is a process, which appends its figures as lines of JSON to the
file $PILLION_BENCH_FIGURES. One that fails or hangs loses its figures, and the run goes on.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import pages
import setting
from tables import PLOT, Figure

BENCH = Path(__file__).resolve().parents[1]
ROOT = BENCH.parents[1]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"))
# The longest case takes about two minutes on two cores.
CASE_SECONDS = 360

UNCHANGED = ["text", "ocr", "voice", "rows", "loads"]
ON_THE_PAGE = [
    *("streams", *UNCHANGED, "python", "c-api", "sessions", "load", "noop", "minilm", "resnet"),
    *("sum", "triton", "pipeline", "gateway", "flood", "restart", "idle"),
]
ONLY_BY_NAME = ["baseline", "batching", "cameras", "clients", "crowd", "joining", "many", "weights"]

Command = Sequence[str | Path]


def command(case: str, build: Path) -> Command:
    """`build` is the folder of `pillion-bench`."""
    if case == "streams":
        return [sys.executable, BENCH / "alone/streams.py"]
    if case in UNCHANGED:
        return [sys.executable, BENCH / "alone/alone.py", case]
    if case == "gateway":
        return [ROOT / ".cache/peers/venv/bin/python", BENCH / "peers/gateway.py"]
    return [build / "pillion-bench", case]


def run_case(words: Command, figures: Path | None, seconds: float) -> str | None:
    """Gives why it failed. Whatever it started ends with it, and so cannot slow the next."""
    variables = {**os.environ, "PILLION_BENCH_FIGURES": str(figures)} if figures else None
    try:
        process = subprocess.Popen(words, stdin=subprocess.DEVNULL, env=variables, process_group=0)
    except OSError as error:
        return str(error)
    try:
        return f"it ended with status {status}" if (status := process.wait(seconds)) else None
    except subprocess.TimeoutExpired:
        return f"it took over {seconds:g} s"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run_cases(cases: Mapping[str, Command], folder: Path | None, seconds: float) -> list[str]:
    """Gives those that failed. Each of the rest has a folder in `folder`, and is not run again."""
    failed = []
    for name, words in cases.items():
        if folder and (folder / name).exists():
            continue
        unfinished = folder and folder / "unfinished"
        if unfinished:
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir()
        print(f"\n== {name}", flush=True)
        started = time.monotonic()
        fault = run_case(words, unfinished and unfinished / "figures.jsonl", seconds)
        if unfinished and not fault and not (unfinished / "figures.jsonl").exists():
            fault = "it gave no figures"
        if fault:
            failed.append(name)
        elif unfinished:
            unfinished.rename(unfinished.with_name(name))
        outcome = f"FAILED, as {fault}" if fault else f"took {time.monotonic() - started:.0f} s"
        print(f"== {name} {outcome}", flush=True)
    return failed


def read_figures(folder: Path, cases: Sequence[str]) -> dict[str, Figure]:
    """Of those that have finished."""
    files = (folder / case / "figures.jsonl" for case in cases)
    lines = (line for file in files if file.exists() for line in file.read_text().splitlines())
    return {fields.pop("name"): Figure(**fields) for fields in map(json.loads, lines)}


def open_run(folder: Path, identity: str, resumes: bool) -> None:
    """Empties the folder, or else makes sure that what is there is from this machine and build."""
    stamp = folder / "identity"
    if not resumes:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        stamp.write_text(identity)
    elif not stamp.exists() or stamp.read_text() != identity:
        sys.exit("there is no run of this build on this machine to resume; run all of `make bench`")


def run_whole(options: argparse.Namespace, program: Path) -> list[str]:
    """Gives what went wrong."""
    is_trial = options.quick or options.build.name != "release"
    folder = TARGET / ("bench-trial" if is_trial else "bench")
    pages.check(ROOT)
    about = setting.machine(), setting.sentence(program)
    open_run(folder, setting.identity(program), options.resume)
    cases = {case: command(case, options.build) for case in ON_THE_PAGE}
    failed = run_cases(cases, folder, CASE_SECONDS)

    into = folder / "pages" if is_trial else ROOT
    figures = read_figures(folder, ON_THE_PAGE)
    absent = pages.write(ROOT, into, figures, folder / "load" / PLOT, *about)
    print(f"\nWrote {into / pages.PAGE} and {into / pages.README}")
    if failed:
        print("To run only the failed cases and complete the pages: make bench CASES=--resume")
    return [*failed, *sorted(it for it in absent if it.partition(".")[0] not in failed)]


def main() -> None:
    """Exits with 1 if a case failed."""
    parser = argparse.ArgumentParser(description=__doc__)
    known = ON_THE_PAGE + ONLY_BY_NAME
    parser.add_argument("cases", nargs="*", help=", ".join(known))
    parser.add_argument("--build", type=Path, default=TARGET / "release", help="of pillion-bench")
    parser.add_argument("--quick", action="store_true", help="only see that the cases work")
    parser.add_argument("--resume", action="store_true", help="finish the last whole run")
    options = parser.parse_args()
    if unknown := [case for case in options.cases if case not in known]:
        parser.error(f"no case {unknown[0]!r}; there are {', '.join(known)}")
    if options.cases and options.resume:
        parser.error("--resume takes no cases")

    program = Path(os.environ.setdefault("PILLION", str(ROOT / ".venv/bin/pillion")))
    os.environ["PILLION_BENCH_QUICK"] = "1" if options.quick else ""
    os.environ["PYTHONPATH"] = str(BENCH / "rapidocr")
    # Unwinding is what ends a case's processes.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    if options.cases:
        cases = {case: command(case, options.build) for case in options.cases}
        failed = run_cases(cases, None, CASE_SECONDS)
    else:
        failed = run_whole(options, program)
    if failed:
        sys.exit(f"these failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
