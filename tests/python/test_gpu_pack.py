"""The parts of `make pack-gpu`. A whole pack takes minutes, and has its own `run rehearse`."""

import io
import os
import shutil
import struct
import subprocess
import time

import numpy as np
import onnx
import pack
import pytest
import shrink_onnxruntime as shrinker
import weights
from harness import direct, save
from jobs import Jobs


def entry(architecture, kernel, filler=0):
    cubin = b"\0.text." + kernel + b"\0" + np.random.default_rng(0).bytes(filler)
    code = subprocess.run(["zstd", "-c"], input=cubin, capture_output=True, check=True).stdout
    return struct.pack("<4xIQI8xI", 32, len(code), len(code), architecture) + code


def library(modules):
    """An ELF file with only the sections that are read, and where each module begins."""
    elf, starts = bytearray(64) + b".nv_fatbin\0\0", []
    for entries in modules:
        starts.append(len(elf))
        elf += struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(entries)) + entries
    table = len(elf)
    elf += struct.pack("<I20xQQ", 0, starts[0], table - starts[0])
    elf += struct.pack("<I20xQQ", 11, 64, 12)
    struct.pack_into("<Q10xHHH", elf, 0x28, table, 40, 2, 1)
    return elf, starts


@pytest.mark.skipif(not shutil.which("zstd"), reason="needs zstd")
def test_shrinking_keeps_one_architectures_kernels_where_they_are_registered():
    add, conv = entry(90, b"_ZN11onnxruntime4cuda3Add"), entry(90, b"_ZN4Conv", 100_000)
    flash = entry(90, b"_ZN11onnxruntime5flash3fwd", 100_000)
    other = entry(80, b"_ZN4Conv", 1000)
    elf, starts = library([other + add, conv + other, other + flash])
    size = len(elf)
    shrinker.shrink(elf, 90)

    def module(start):
        return elf[start + 16 :][: struct.unpack_from("<Q", elf, start + 8)[0]]

    assert list(map(module, starts)) == [add, conv, add]
    assert len(elf) == size and other not in elf and flash[-1000:] not in elf[starts[2] :]
    with pytest.raises(SystemExit, match="no code for sm_70"):
        shrinker.shrink(library([add])[0], 70)


def test_a_large_weight_comes_back_seeded_with_its_spread(tmp_path):
    text = "(float[N,128] x) => (float[N,128] y) { z = MatMul(x, w) y = Add(z, b) }"
    large = np.random.default_rng(1).normal(0, 3, (128, 128)).astype(np.float32)
    trained = save(tmp_path / "trained", text, w=large, b=large[0])
    weights.strip(trained, tmp_path / "stripped")
    assert (tmp_path / "stripped").stat().st_size < 2048
    weights.seed(tmp_path / "stripped", tmp_path / "seeded")

    seeded, bias = map(onnx.numpy_helper.to_array, onnx.load(tmp_path / "seeded").graph.initializer)
    assert seeded.std() == pytest.approx(3, rel=0.05) and (bias == large[0]).all()
    answer = direct(tmp_path / "seeded")({"x": np.eye(128, dtype=np.float32)})["y"]
    np.testing.assert_allclose(answer, seeded + bias, atol=1e-5)


def test_a_pack_that_is_too_large_fails_and_is_removed(tmp_path):
    folder = tmp_path / "pack"
    folder.mkdir()
    with (folder / "archive").open("wb") as archive:
        archive.truncate(60 << 20)
    assert "60.0 MiB" in pack.check_size(folder, 3 << 20)
    with pytest.raises(SystemExit, match="must be under 64 MiB"):
        pack.check_size(folder, 4 << 20)
    assert not folder.exists()


def test_a_run_goes_on_after_failures_and_says_what_it_had_no_time_for():
    log = io.StringIO()
    jobs = Jobs(log, time.time() + 600, os.environ)
    jobs.run("fails", ["sh", "-c", "echo the reason; exit 3"], 600)
    jobs.run("hangs", ["sleep", "600"], 0.01)
    jobs.run("passes", ["true"], 600)
    jobs.deadline = 0
    jobs.run("late", ["true"], 600)
    assert not jobs.summarise()
    for words in (
        "FAILED with 3: fails",
        "the reason",
        "TIMED OUT: hangs",
        "no time left for late",
    ):
        assert words in log.getvalue()
    assert "1 passed, 2 failed, 1 not run" in log.getvalue()
