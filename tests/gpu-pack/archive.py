"""Writes the pack's archives, which Python's own `tarfile` can read."""

import lzma
import tarfile
from collections.abc import Iterable
from pathlib import Path

# The dictionary spans one copy of ONNX Runtime, so the second costs little.
FILTERS = [{"id": lzma.FILTER_X86}, {"id": lzma.FILTER_LZMA2, "preset": 6, "dict_size": 64 << 20}]


def write_archive(archive: Path, folder: Path, files: Iterable[Path]) -> None:
    """Holds `files` in their order, by their paths below `folder`."""
    with (
        lzma.open(archive, "wb", filters=FILTERS) as compressed,
        tarfile.open(fileobj=compressed, mode="w|") as tar,
    ):
        for file in files:
            tar.add(file, file.relative_to(folder), recursive=False)
