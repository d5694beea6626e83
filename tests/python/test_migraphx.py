"""The real MIGraphX library, on its `ref` target."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from harness import (
    FIXTURES,
    MIGRAPHX_RUN,
    assert_agree,
    assert_fails,
    direct,
    pillion,
    save,
    sentence,
    succeeded,
)

PAIR = FIXTURES / "pair.onnx"
# So that every answer is MIGraphX's own.
ONLY = ("--fallback", "false")


@pytest.fixture
def daemon(start):
    return start("--engine", "migraphx-ref", prefix=[MIGRAPHX_RUN])


def pair(random, rows):
    return {name: random.normal(size=(rows, 3)).astype(np.float32) for name in "ab"}


def save_mxr(path, rows, *target):
    script = Path(__file__).with_name("save_mxr.py")
    subprocess.run(
        [MIGRAPHX_RUN, sys.executable, script, PAIR, path, str(rows), *target], check=True
    )
    return path


@pytest.mark.parametrize("name", ["pair", "external"])
def test_several_inputs_and_outputs_at_any_number_of_rows(daemon, name):
    assert "runs on migraphx-ref" in daemon.load(FIXTURES / f"{name}.onnx", "--max-batch", 6, *ONLY)
    random, expect = np.random.default_rng(1), direct(PAIR)
    for rows in (0, 1, 3, 5, 6, 15):
        feeds = pair(random, rows)
        assert_agree(daemon.infer(name, feeds)[0], expect(feeds))


def test_an_option_of_onnxruntimes_is_not_passed_over(daemon):
    entry = '{ config = { "session.x64quantprecision" = "1" } }'
    assert_fails(daemon.run("load", PAIR, "--onnxruntime", entry), "cannot honour", "x64quant")


def test_a_padded_batch_across_processes(daemon):
    path, random = FIXTURES / "lookup.onnx", np.random.default_rng(2)
    daemon.load(
        path, "--max-batch", 3, "--max-wait", "60s", "--pad", "{axis = 1, buckets = [8]}", *ONLY
    )
    requests = [{"ids": random.integers(-100, 100, (1, length))} for length in (2, 5, 7)]
    answers = daemon.infer_at_once("lookup", requests)
    for feeds, (outputs, stats) in zip(requests, answers, strict=True):
        assert_agree(outputs, direct(path)(feeds))
        assert stats["batch_size"] == 3


@pytest.mark.parametrize("name", ["one_row", "one_row_external"])
def test_a_model_of_one_row_is_batched_across_processes(daemon, name):
    path, random = FIXTURES / f"{name}.onnx", np.random.default_rng(3)
    assert "was freed" in daemon.load(path, "--max-batch", 3, "--max-wait", "60s", *ONLY)
    requests = [{"x": random.normal(size=(1, 3, 1)).astype(np.float32)} for _ in range(3)]
    for feeds, (outputs, stats) in zip(requests, daemon.infer_at_once(name, requests), strict=True):
        assert_agree(outputs, direct(FIXTURES / "one_row.onnx")(feeds))
        assert stats["batch_size"] == 3


def test_one_program_serves_each_bucket(daemon):
    path, random = FIXTURES / "lookup.onnx", np.random.default_rng(5)
    daemon.load(path, "--max-batch", 6, "--pad", "{axis = 1, buckets = [8, 16]}", *ONLY)
    expect = direct(path)
    for rows in range(1, 7):
        for length in (1, 5, 8, 9, 16):
            feeds = {"ids": random.integers(0, 100, (rows, length))}
            assert_agree(daemon.infer("lookup", feeds)[0], expect(feeds))
    compiled = re.findall(r"compiling (\[.*\])", daemon.log.read_text())
    assert compiled == [f"[{rows}, {length}]" for rows in (1, 6, 2, 4) for length in (16, 8)]


def test_a_cache_that_was_filled_ahead_serves_a_daemon(daemon):
    flags = ("--engine", "migraphx-ref", "--max-batch", 2)
    compiled = pillion("compile", PAIR, *flags, prefix=[MIGRAPHX_RUN], env=daemon.environment)
    assert "2 programs are in the cache, 2 of them new" in succeeded(compiled)
    daemon.load(PAIR, *flags, *ONLY)
    programs, feeds = daemon.models()["pair"]["programs"], pair(np.random.default_rng(6), 2)
    assert (programs["compiles"], programs["from_cache"]) == (0, 2)
    assert_agree(daemon.infer("pair", feeds)[0], direct(PAIR)(feeds))


def test_minilm(daemon):
    path, random = FIXTURES / "minilm.onnx", np.random.default_rng(3)
    daemon.load(
        path, "--max-batch", 2, "--max-wait", "60s", "--pad", "{axis = 1, buckets = [8]}", *ONLY
    )
    requests, expect = [sentence(random, tokens) for tokens in (5, 8)], direct(path)
    answers = daemon.infer_at_once("minilm", requests)
    for feeds, (outputs, stats) in zip(requests, answers, strict=True):
        assert_agree(outputs, expect(feeds), 1e-4)
        assert stats["batch_size"] == 2


@pytest.mark.parametrize("target", [["ref"], []], ids=["compiled", "parsed"])
def test_a_saved_program(daemon, tmp_path, target):
    path, feeds = save_mxr(tmp_path / "saved.mxr", 2, *target), pair(np.random.default_rng(4), 2)
    expected = direct(PAIR)(feeds)
    assert "fixed first axis of 2" in daemon.load(path)
    numbered = {f"output_{index}": array for index, array in enumerate(expected.values())}
    assert_agree(daemon.infer("saved", feeds)[0], numbered)

    shutil.copy(PAIR, tmp_path / "saved.onnx")
    daemon.load(path, "--name", "named")
    assert_agree(daemon.infer("named", feeds)[0], expected)


def test_a_workers_program_takes_names_only_from_an_onnx_file_in_its_folders(start, tmp_path):
    folder = tmp_path / "workers"
    folder.mkdir()
    shutil.copy(save_mxr(folder / "inside_b1.mxr", 1, "ref"), folder / "outside_b1.mxr")
    shutil.copy(PAIR, folder / "inside.onnx")
    (folder / "outside.onnx").symlink_to(PAIR)
    flags = "--engine=migraphx-ref", "--http=0", "--worker-folder=workers"
    daemon = start(*flags, prefix=[MIGRAPHX_RUN])
    for stem, output in ("inside", '"mixed"'), ("outside", '"output_1"'):
        worker = {"model": f"{folder}/{stem}.onnx", "batch": 1}
        _, endpoint = daemon.fetch("/workers/migraphx/load", worker)
        assert output in daemon.fetch(f"/models/{endpoint}")[1]


def test_saved_programs_that_cannot_run_say_why(daemon, tmp_path):
    good = save_mxr(tmp_path / "good.mxr", 1, "ref").read_bytes()
    cases = [
        (good[: len(good) // 2], "damaged"),
        (good.replace(b"version\x07", b"version\x05", 1), "format 5"),
        (good.replace(b"name\xa3ref", b"name\xa3gpu", 1), 'target "gpu"'),
        (good.replace(b"@param", b"@wrong"), "@wrong"),
    ]
    for content, reason in cases:
        (tmp_path / "bad.mxr").write_bytes(content)
        assert_fails(daemon.run("load", "bad.mxr"), "ModelError", reason)
    assert_fails(daemon.run("load", "good.mxr", "--engine", "onnxruntime"), "cannot run a .mxr")
    assert daemon.models() == {}


def test_models_that_migraphx_cannot_answer_are_refused_with_its_reason(daemon, tmp_path):
    assert_fails(daemon.run("load", FIXTURES / "nonzero.onnx"), "pads the result of NonZero")
    assert_fails(daemon.run("load", FIXTURES / "strings.onnx"), "no strings")
    determinant = save(tmp_path / "det.onnx", "(float[N,2,2] x) => (float[N] y) { y = Det(x) }")
    assert_fails(daemon.run("load", determinant), "Unknown operator: Det")
    assert "runs on onnxruntime" in daemon.load(determinant, "--engine", "onnxruntime")
