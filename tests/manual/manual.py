"""Reads the samples out of Markdown files, and follows a guide as its reader would."""

import re
import subprocess
import textwrap
from collections import Counter
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
FENCE = re.compile(r"^ *```(\w*)[^\n]*\n(.*?)^ *```$", re.M | re.S)
HEADING = re.compile(r"^#+ (.*)", re.M)
SAVED = re.compile(r"Save\sthis\sas\s`([\w.]+)`.*?```python\n(.*?)```", re.S)
NUMBER = re.compile(r"\b\d[\d.]*")


class Sample(NamedTuple):
    page: str
    language: str
    code: str


def prose(page):
    return FENCE.sub("", (ROOT / page).read_text())


def anchors(text):
    """As GitHub makes them, in order."""
    headings = HEADING.findall(text.lower())
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def samples_of(page):
    """Named as `docs/rust.md#rust rust`, and a section's second one with ` 2` after that."""
    text, seen = (ROOT / page).read_text(), Counter()
    for fence in FENCE.finditer(text):
        section = ["", *anchors(FENCE.sub("", text[: fence.start()]))][-1]
        language = fence[1] or "text"
        name = f"{page}#{section} {language}"
        seen[name] += 1
        number = f" {seen[name]}" if seen[name] > 1 else ""
        yield name + number, Sample(page, language, textwrap.dedent(fence[2]))


def follow(page, folder, prelude="", edit=str, **options):
    """Saves a guide's files, and runs its commands in one shell. A text block must be what the
    commands before it print, but for its numbers. Gives what was printed for each such block."""
    for name, code in SAVED.findall((ROOT / page).read_text()):
        (folder / name).write_text(code)
    script, shown, outputs = f"trap 'kill $(jobs -p) 2>/dev/null || true' EXIT\n{prelude}\n", {}, []
    for _, (_, language, code) in samples_of(page):
        if language == "sh":
            outputs.append(folder / f"printed{len(outputs)}")
            script += f"{{\n{edit(code)}}} >'{outputs[-1]}' 2>&1\n"
        elif language == "text":
            shown[outputs[-1]] = code
    status = subprocess.run(["bash", "-ec", script], cwd=folder, **options).returncode
    assert status == 0, "".join(file.read_text() for file in outputs if file.exists())
    for file, block in shown.items():
        assert is_shown(file.read_text(), block), f"{page} shows\n{block}for\n{file.read_text()}"
    return [file.read_text() for file in shown]


def is_shown(printed, block):
    """Whether the block's lines come in that order. Others, such as notes on a slow load, may lie
    between them."""

    def outlines(text):
        return [NUMBER.sub("0", line).split() for line in text.splitlines() if line.strip(". ")]

    lines = iter(outlines(printed))
    return all(line in lines for line in outlines(block))
