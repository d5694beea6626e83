"""Writes a run's tables and plot into docs/performance.md and README.md, between their markers."""

import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from tables import PLOT, Figure, Tables

PAGE, README = Path("docs/performance.md"), Path("README.md")
BLOCK = re.compile(r"^(<!-- bench:(\S+) -->)\n.*?^(<!-- /bench -->)$", re.MULTILINE | re.DOTALL)


def fill(path: Path, blocks: Mapping[str, str]) -> str:
    """Its text with new blocks. They must match, so that none is left from another run."""
    text = path.read_text()
    found = sorted(match[2] for match in BLOCK.finditer(text))
    if found != sorted(blocks):
        raise ValueError(f"{path} has the blocks {found}, and should have {sorted(blocks)}")
    return BLOCK.sub(lambda match: f"{match[1]}\n\n{blocks[match[2]]}\n\n{match[3]}", text)


def filled(root: Path, tables: Tables, machine: str, setting: str, plot: bool) -> dict[Path, str]:
    """The text of each page."""
    blocks = {PAGE: tables.page(setting, plot), README: tables.readme(machine)}
    return {page: fill(root / page, its) for page, its in blocks.items()}


def check(root: Path) -> None:
    """Finds a fault in the markers before a run is spent."""
    filled(root, Tables({}), "", "", plot=False)


def write(
    root: Path, into: Path, figures: Mapping[str, Figure], plot: Path, machine: str, setting: str
) -> set[str]:
    """Reads the pages under `root`, and writes them under `into`. Gives the figures it lacked."""
    tables, picture = Tables(figures), into / PAGE.with_name(PLOT)
    picture.parent.mkdir(parents=True, exist_ok=True)
    for page, text in filled(root, tables, machine, setting, plot.exists()).items():
        (into / page).write_text(text)
    if plot.exists():
        shutil.copyfile(plot, picture)
    else:
        picture.unlink(missing_ok=True)
    return tables.absent
