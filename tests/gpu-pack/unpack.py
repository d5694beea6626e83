#!/usr/bin/env python3
"""Runs `make test-gpu` or `make bench-gpu` from this pack, with no network and no Rust.

    run test LOGS [WORD...]     the tests, or those with one of these words in their names
    run bench LOGS [NAME...]    the benchmark, or only the cases and models that are named
    run rehearse LOGS [WORD...] the tests and the benchmark's smoke test, on stand-ins
    run exec LOGS COMMAND...    any command in the unpacked checkout, with the same variables

Each writes LOGS/test.log or the like, goes on after a failure, and ends within PACK_SECONDS, 570 by
default. This Python needs numpy, onnx, pytest, OpenCV and PyTorch, with its `nvidia-*` wheels.
"""

import hashlib
import lzma
import os
import shutil
import sys
import tarfile
import tempfile
import time
from pathlib import Path

PACK = Path(__file__).resolve().parent
ARCHIVES = {"pillion.tar.xz": ".", "onnxruntime-gpu.tar.xz": ".venv/lib/python3/site-packages"}


def unpacked() -> Path:
    """Unpacks it once for each content."""
    digest = hashlib.sha256(b"".join((PACK / name).read_bytes() for name in ARCHIVES)).hexdigest()
    folder = Path(tempfile.gettempdir(), f"pillion-{os.getuid()}-{digest[:8]}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        sys.exit(f"{folder} is another user's; set TMPDIR to a folder of your own")
    tree = folder / "tree"
    if not (tree / ".unpacked").exists():
        shutil.rmtree(tree, ignore_errors=True)
        for name, place in ARCHIVES.items():
            # tarfile's own decompression is very slow on long runs of zeros.
            with lzma.open(PACK / name) as file, tarfile.open(fileobj=file, mode="r|") as archive:
                archive.extractall(tree / place, filter="data")
        (tree / ".unpacked").touch()
    return tree


if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in ("test", "bench", "rehearse", "exec"):
        sys.exit(__doc__)
    deadline = time.time() + float(os.environ.get("PACK_SECONDS", 570))
    runner = unpacked() / "tests/gpu-pack/runner.py"
    os.execv(sys.executable, [sys.executable, "-u", str(runner), str(deadline), *sys.argv[1:]])
