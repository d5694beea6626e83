"""Shrinks a wheel of onnxruntime-gpu to what the tests need on one GPU architecture.

Usage: shrink_onnxruntime.py WHEEL ARCHITECTURE ARCHIVE

Most of the wheel is the CUDA provider's fat binaries, each with one module's code for every
architecture. They are rewritten in place, and stay valid: the code for other architectures goes,
and a module that only large language models use gets the library's smallest module in its place.
So flash attention and mixtures of experts fail with the result. It needs `zstd`.
"""

import re
import struct
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

from archive import write_archive

PROVIDER = "onnxruntime/capi/libonnxruntime_providers_cuda.so"
# Magic, version, the header's size, and the size of the entries behind it.
FAT_HEADER = struct.Struct("<IHHQ")
FAT_MAGIC = 0xBA55ED50
# The header's size, the room for the code, the compressed code's size, and the architecture.
ENTRY_HEADER = struct.Struct("<4xIQI8xI")
KERNEL = re.compile(rb"\0\.text\.(\w+)")
# Every module that includes CUB has its empty kernel.
UNUSED_KERNEL = re.compile(
    rb"_ZN(7cutlass|9fused_moe|11onnxruntime(5flash|3llm)|3cub.*EmptyKernel)"
)
SMALLEST_WORTH_DROPPING = 64 << 10


def section(elf: bytearray, name: bytes) -> range:
    (table,) = struct.unpack_from("<Q", elf, 0x28)
    step, count, names_index = struct.unpack_from("<HHH", elf, 0x3A)
    headers = [struct.unpack_from("<I20xQQ", elf, table + step * at) for at in range(count)]
    for name_offset, start, size in headers:
        if elf.startswith(name + b"\0", headers[names_index][1] + name_offset):
            return range(start, start + size)
    sys.exit(f"the CUDA provider has no section {name.decode()}")


def fat_binaries(elf: bytearray) -> Iterator[range]:
    """Where the entries of each lie."""
    whole = section(elf, b".nv_fatbin")
    at = whole.start
    while at < whole.stop:
        magic, _, header, size = FAT_HEADER.unpack_from(elf, at)
        if (magic, header) != (FAT_MAGIC, FAT_HEADER.size):
            sys.exit(f"expected a fat binary at byte {at} of the CUDA provider")
        yield range(at + header, at + header + size)
        at += header + size


def entries_for(architecture: int, elf: bytearray, entries: range) -> Iterator[bytes]:
    at = entries.start
    while at < entries.stop:
        header, size, _, built_for = ENTRY_HEADER.unpack_from(elf, at)
        if built_for == architecture:
            yield bytes(elf[at : at + header + size])
        at += header + size


def is_unused(entry: bytes) -> bool:
    header, size, compressed, _ = ENTRY_HEADER.unpack_from(entry)
    if size < SMALLEST_WORTH_DROPPING:
        return False
    code = entry[header : header + compressed]
    cubin = subprocess.run(["zstd", "-dc"], input=code, stdout=subprocess.PIPE, check=True).stdout
    kernels = KERNEL.findall(cubin)
    return bool(kernels) and all(UNUSED_KERNEL.match(kernel) for kernel in kernels)


def shrink(elf: bytearray, architecture: int) -> None:
    modules = {place: list(entries_for(architecture, elf, place)) for place in fat_binaries(elf)}
    every = [entry for entries in modules.values() for entry in entries]
    if not every:
        sys.exit(f"the wheel has no code for sm_{architecture}; name one that it is built for")
    smallest = min(every, key=len)
    for place, entries in modules.items():
        is_dropped = all(is_unused(entry) for entry in entries)
        kept = smallest if is_dropped else b"".join(entries)
        if len(kept) <= len(place):
            struct.pack_into("<Q", elf, place.start - 8, len(kept))
            elf[place.start : place.stop] = kept.ljust(len(place), b"\0")


def main(wheel: Path, architecture: int, archive: Path) -> None:
    with tempfile.TemporaryDirectory() as temporary, zipfile.ZipFile(wheel) as files:
        folder = Path(temporary)
        files.extractall(folder, [name for name in files.namelist() if "tensorrt.so" not in name])
        provider = bytearray((folder / PROVIDER).read_bytes())
        shrink(provider, architecture)
        (folder / PROVIDER).write_bytes(provider)
        # By size, the C library and the Python module, which are nearly the same, are neighbours.
        kept = [file for file in folder.rglob("*") if file.is_file()]
        write_archive(archive, folder, sorted(kept, key=lambda file: file.stat().st_size))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
