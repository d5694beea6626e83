"""Fills the folder of `make pack-gpu`.

Usage: pack.py BUILT ONNXRUNTIME_ARCHIVE FOLDER

BUILT is cargo's folder with the daemon, the Python client and the benchmark. The pack unpacks as a
checkout in which `make setup` and `cargo test --no-run` have been run.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import weights
from archive import write_archive

ROOT = Path(__file__).resolve().parents[2]
LIMIT = 64 << 20
# Each crate's integration test that has cases for a GPU.
TESTS = [
    ("pillion-engine-ort", "conformance"),
    ("pillion-engine-migraphx", "conformance"),
    ("pillion-suite", "gpu"),
    ("pillion-bench", "gpu"),
]
TOO_LARGE = {"minilm.onnx", "ocr_det.onnx", "ocr_rec.onnx"}
SITE_PACKAGES = ".venv/lib/python3/site-packages"


def printed_by(*command: str) -> str:
    return subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout


def source_files() -> list[Path]:
    listed = printed_by("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    return [Path(name) for name in listed.split("\0") if (ROOT / name).is_file()]


def test_programs() -> dict[str, Path]:
    """By their names in the pack. The command is that of `make debug-build`, so it only lists."""
    build = "cargo build --quiet --locked --workspace --all-features --all-targets"
    found = {}
    for line in printed_by(*build.split(), "--message-format=json").splitlines():
        artifact = json.loads(line)
        if artifact.get("executable") and artifact["target"]["kind"] == ["test"]:
            manifest = tomllib.loads(Path(artifact["manifest_path"]).read_text())
            found[manifest["package"]["name"], artifact["target"]["name"]] = artifact["executable"]
    if missing := [test for test in TESTS if test not in found]:
        sys.exit(f"cargo built no such tests: {missing}")
    return {"-".join(test): Path(found[test]) for test in TESTS}


def stage(tree: Path, built: Path) -> None:
    def place(name: str | Path) -> Path:
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        return tree / name

    for file in source_files():
        shutil.copy(ROOT / file, place(file))
        if file.is_relative_to("client-py/python"):
            shutil.copy(ROOT / file, place(SITE_PACKAGES / file.relative_to("client-py/python")))
    for fixture in (ROOT / ".cache/fixtures").iterdir():
        if fixture.name not in TOO_LARGE:
            shutil.copy(fixture, place(f".cache/fixtures/{fixture.name}"))
    weights.strip(ROOT / ".cache/fixtures/minilm.onnx", place(".cache/minilm-stripped.onnx"))

    programs = {f"target/debug/deps/{name}": path for name, path in test_programs().items()}
    programs[".venv/bin/pillion"] = built / "pillion"
    programs[f"{SITE_PACKAGES}/pillion/_native.abi3.so"] = built / "libpillion_native.so"
    programs["target/debug/pillion-bench"] = built / "pillion-bench"
    for stand_in in built.with_name("debug").glob("libstand_in_*.so"):
        programs[f"target/debug/{stand_in.name}"] = stand_in
    for name, path in programs.items():
        subprocess.run(["strip", "-o", place(name), path], check=True)


def check_size(folder: Path, source: int) -> str:
    """The source counts, since it may travel beside the pack. A pack that is too large goes."""
    pack = sum(file.stat().st_size for file in folder.iterdir())
    sizes = f"{folder} has {pack / 2**20:.1f} MiB, and the source {source / 2**20:.1f} MiB"
    if pack + source >= LIMIT:
        shutil.rmtree(folder)
        sys.exit(f"{sizes}, which together must be under {LIMIT >> 20} MiB")
    return sizes


def main(built: Path, onnxruntime: Path, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as temporary:
        tree = Path(temporary)
        stage(tree, built)
        files = sorted(file for file in tree.rglob("*") if file.is_file())
        write_archive(folder / "pillion.tar.xz", tree, files)
    shutil.copyfile(onnxruntime, folder / "onnxruntime-gpu.tar.xz")
    shutil.copy(Path(__file__).with_name("unpack.py"), folder / "run")

    sizes = check_size(folder, sum((ROOT / file).stat().st_size for file in source_files()))
    print(f"{sizes}. There, start `{folder}/run test LOGS` or `{folder}/run bench LOGS`.")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
