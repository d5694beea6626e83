"""Builds the daemon's wheel: maturin's, with the library that stands in for libonnxruntime.so.

maturin packs programs or a library, and never both. As a script, this adds the library to a wheel
that maturin has made: `wheel_backend.py WHEEL PROFILE [RUSTC_FLAG...]`.
"""

from __future__ import annotations

import argparse
import base64
import hashlib
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path
from typing import Any

import maturin

LIBRARY = "libpillion_onnxruntime.so"

# There is no sdist, since maturin would leave the library's crate out of it.
get_requires_for_build_wheel = maturin.get_requires_for_build_wheel
prepare_metadata_for_build_wheel = maturin.prepare_metadata_for_build_wheel


def build_wheel(
    wheel_directory: str, config_settings: Any = None, metadata_directory: str | None = None
) -> str:
    name: str = maturin.build_wheel(wheel_directory, config_settings, metadata_directory)
    parser = argparse.ArgumentParser()
    parser.add_argument("--profile", default="release")
    chosen, _ = parser.parse_known_args(maturin.get_maturin_pep517_args(config_settings))
    add_library(Path(wheel_directory, name), build_library(chosen.profile))
    return name


def build_library(profile: str, *rustc_flags: str) -> Path:
    manifest = Path(__file__).resolve().parents[2] / "client-ort/Cargo.toml"
    command = ["cargo", "rustc", "--locked", f"--manifest-path={manifest}", f"--profile={profile}"]
    command += ["--message-format=json-render-diagnostics", "--", *rustc_flags]
    messages = subprocess.check_output(command)
    files = (it for line in messages.splitlines() for it in json.loads(line).get("filenames", ()))
    return next(Path(file) for file in files if Path(file).name == LIBRARY)


def add_library(wheel: Path, library: Path) -> None:
    """It is installed in `lib/pillion` of the environment, where the program looks."""
    content, changed = library.read_bytes(), wheel.with_suffix(".new")
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
    with zipfile.ZipFile(wheel) as old, zipfile.ZipFile(changed, "w") as new:
        record = next(it for it in old.infolist() if it.filename.endswith(".dist-info/RECORD"))
        name = record.filename.replace(".dist-info/RECORD", f".data/data/lib/pillion/{LIBRARY}")
        entry = zipfile.ZipInfo(name, record.date_time)
        entry.external_attr = 0o100755 << 16
        new.writestr(entry, content, zipfile.ZIP_DEFLATED)
        for item in old.infolist():
            added = f"{name},sha256={digest},{len(content)}\n" if item is record else ""
            new.writestr(item, added.encode() + old.read(item))
    os.replace(changed, wheel)


if __name__ == "__main__":
    add_library(Path(sys.argv[1]), build_library(*sys.argv[2:]))
