import json
import os
import re
import stat
import subprocess

import ml_dtypes
import numpy as np
import pytest
from harness import FIXTURES, PILLION, ROOT, assert_fails, pillion, succeeded

GRID = np.arange(24).reshape(2, 3, 4)


@pytest.fixture
def identity(start):
    return start("builtin:identity")


HAS_GPU = any(map(os.path.exists, ["/dev/kfd", "/dev/nvidiactl", "/dev/dxg", "/opt/rocm"]))


def test_the_demo_finds_each_sentences_match_through_shared_batches():
    program = os.environ.get("PILLION_DEMO", ROOT / "target/debug/pillion-demo")
    command = [program, PILLION, ROOT / ".cache/models"]
    no_gpu = {**os.environ, "HIP_VISIBLE_DEVICES": "-1", "CUDA_VISIBLE_DEVICES": "-1"}
    options = {"env": no_gpu, "capture_output": True, "text": True, "timeout": 300}
    report = succeeded(subprocess.run(command, **options))
    rows = [line for line in report.splitlines() if line[:1].isdigit()]
    assert len(rows) == 16 and len({row.split()[0] for row in rows}) == 4
    assert sum("cat is asleep" in row and "kitten naps" in row for row in rows) == 2
    batches = {int(size): int(count) for size, count in re.findall(r"size (\d+): (\d+)", report)}
    assert sum(batches.values()) == 16 and max(batches) > 1
    assert "on the CPU: 16 requests" in report and "not replayed" in report
    assert "bytes copied: " in report


@pytest.mark.parametrize(
    "array",
    [
        *(GRID.astype(dtype) for dtype in ["?", "u1", "i2", "u8", "f2", "f4", "f8", ">i4", ">f8"]),
        np.asfortranarray(GRID),
        np.asfortranarray(GRID.astype(">f4")),
        np.float32(2.5),
        np.zeros((0, 3)),
        np.array([["", "naïve"], ["日本語", "a\0b"]]),
        np.array(["big"], ">U5"),
        np.array([b"\xff\xfe", b"x"]),
    ],
    ids=lambda array: f"{array.dtype.str}{array.shape}",
)
def test_arrays_as_numpy_saves_them(identity, tmp_path, array):
    np.save(tmp_path / "in.npy", array)
    np.savez_compressed(tmp_path / "in.npz", input=array)
    for argument in ("in.npy", "input=in.npy", "in.npz"):
        succeeded(identity.run("infer", "identity", argument, "-o", "out.npy"))
        output = np.load(tmp_path / "out.npy")
        assert output.shape == array.shape and output.dtype.kind == array.dtype.kind
        np.testing.assert_array_equal(output, array)


def test_bfloat16_is_two_raw_bytes(identity, tmp_path):
    np.save(tmp_path / "in.npy", np.array([1.5, -2], ml_dtypes.bfloat16))
    shown = succeeded(identity.run("infer", "identity", "in.npy", "-o", "out.npy"))
    assert "bfloat16 [2]: 1.5 -2" in shown
    assert np.load(tmp_path / "out.npy").view(ml_dtypes.bfloat16).tolist() == [1.5, -2]


def test_array_files_that_cannot_be_read(identity, tmp_path):
    np.save(tmp_path / "good.npy", GRID)
    good = (tmp_path / "good.npy").read_bytes()
    np.save(tmp_path / "objects.npy", np.array([{}], object))
    np.save(tmp_path / "complex.npy", np.array([1j]))
    (tmp_path / "cut.npy").write_bytes(good[:-1])
    (tmp_path / "huge.npy").write_bytes(
        good.replace(b"(2, 3, 4), }" + b" " * 24, b"(9999999999, 9999999999, 9999999), }")
    )
    (tmp_path / "text.npy").write_text("1,2,3")
    (tmp_path / "text.npz").write_text("1,2,3")
    cases = {
        "objects.npy": "pickled",
        "complex.npy": "c16",
        "cut.npy": "ends after 191",
        "huge.npy": "at most",
        "text.npy": "not a .npy file",
        "text.npz": "text.npz",
        "missing.npy": "No such file",
    }
    for name, reason in cases.items():
        assert_fails(identity.run("infer", "identity", name), name, reason)


def test_infer_names_inputs_and_selects_outputs(start, tmp_path):
    daemon = start(FIXTURES / "pair.onnx")
    for name in ("a", "b", "other"):
        np.save(tmp_path / f"{name}.npy", np.ones((1, 3), np.float32))
    shown = succeeded(daemon.run("infer", "pair", "a.npy", "b=other.npy", "--select", "sum"))
    assert shown.startswith('"sum" float32 [1, 3]: 2.0 2.0 2.0\nbatch of 1 (idle), 0 bytes copied')
    assert_fails(daemon.run("infer", "pair", "other.npy"), "NAME=other.npy")
    assert_fails(daemon.run("infer", "pair", "a.npy"), "InvalidRequest", '"b"', "missing")
    assert_fails(daemon.run("infer", "pair", "a.npy", "b.npy", "-o", "o.npy"), "2 outputs")
    assert_fails(daemon.run("infer", "pear"), "NotFound")


def test_load_status_bench_and_unload(daemon):
    loaded = daemon.run("load", FIXTURES / "double.onnx", "--name", "twice", "--max-batch", 3)
    assert "twice: checking that a batch changes no answer" in loaded.stderr
    assert 'input  "x" float32 [-1, -1]' in succeeded(loaded)
    daemon.load(FIXTURES / "nonzero.onnx")

    assert_fails(daemon.run("bench", "twice"), "--shape")
    arguments = ["bench", "twice", "--shape", "x=5,2", "--clients", 2, "--duration", "0.2"]
    report = json.loads(succeeded(daemon.run(*arguments, "--json")))
    assert report["batch_sizes"] == {"3": report["requests"]} and report["clients"] == 2
    assert sorted(report["latency_us"]) == ["max", "p50", "p90", "p99"]
    assert "batch sizes   3: 100.0%" in succeeded(daemon.run(*arguments))
    assert daemon.models()["twice"]["requests"] > report["requests"]

    status = succeeded(daemon.run("status"))
    assert "twice    ready  onnxruntime  3" in status and "nonzero: not batched: " in status
    succeeded(daemon.run("unload", "twice"))
    assert list(daemon.models()) == ["nonzero"]


def test_the_rows_of_one_request_are_not_shown_as_a_batch(daemon):
    assert "no model is loaded" in succeeded(daemon.run("status"))
    daemon.load(FIXTURES / "double.onnx", "--batch=false")
    assert "batch sizes   none" in succeeded(
        daemon.run("bench", "double", "--shape=263,2", "--duration=0.1")
    )
    status = succeeded(daemon.run("status"))
    assert re.search(r"^double +ready +\S+ +- +0 +\d+ +-$", status, re.M), status
    assert "not batched" in status and "no client is connected" in status


def test_the_log_warns_of_a_model_that_is_not_batched_and_of_no_other(daemon):
    vad = ROOT / ".cache/vad/silero_vad/data/silero_vad.onnx"
    for model in FIXTURES / "one_row.onnx", vad, FIXTURES / "nonzero.onnx":
        daemon.load(model, "--engine=onnxruntime")
    log = daemon.log.read_text()
    assert re.findall(r'WARN .* model="(.*)"', log) == ["nonzero"] and "was freed" in log


def test_bench_of_a_file_says_to_load_it(daemon):
    assert_fails(daemon.run("bench", FIXTURES / "double.onnx"), "`pillion load`")
    assert "`pillion load`" not in daemon.run("bench", "double").stderr


def test_a_lone_client_is_not_told_to_wait_for_others(daemon):
    assert "double runs on onnxruntime (CPU)" in daemon.load(
        FIXTURES / "double.onnx", "--engine=onnxruntime"
    )
    while daemon.models()["double"]["requests"] < 8:
        succeeded(daemon.run("bench", "double", "--shape=1,2", "--duration=0.1"))
    status = succeeded(daemon.run("status"))
    assert "no other request was waiting" in status and "max_wait" not in status


@pytest.mark.skipif(HAS_GPU, reason="this machine has a GPU")
def test_with_no_gpu_that_is_said_once_and_nobody_is_asked_for_rocm(daemon):
    for name in "double", "pair":
        daemon.load(FIXTURES / f"{name}.onnx")
    log = daemon.log.read_text()
    assert log.count("loading on onnxruntime") == 2 and log.count("`pillion doctor`") == 1
    assert "MIGraphX" not in log

    report = daemon.run("doctor").stdout
    assert "models run on the CPU" in report and "1 problem," in report and "ROCm" not in report
    assert "install ROCm" in daemon.run("doctor", "--engine=migraphx").stdout


def test_a_stale_socket_is_replaced_and_a_live_one_never(start, tmp_path):
    first = start("builtin:noop")
    assert stat.S_IMODE((tmp_path / "socket").stat().st_mode) == 0o600
    assert_fails(first.run("serve"), "already listening", f"process {first.process.pid}")
    assert list(first.models()) == ["noop"]

    first.stop()
    assert_fails(first.run("status"), "Unavailable", "pillion serve")
    assert list(start("builtin:identity").models()) == ["identity"]


def test_both_sides_find_the_users_default_socket(tmp_path):
    environment = {key: value for key, value in os.environ.items() if key != "PILLION_SOCKET"}
    environment["XDG_RUNTIME_DIR"] = str(tmp_path)
    options = {"env": environment, "cwd": tmp_path}
    with subprocess.Popen([PILLION, "serve"], stderr=subprocess.PIPE, **options) as daemon:
        try:
            assert b"pillion/pillion.sock" in daemon.stderr.readline()
            assert (
                json.loads(succeeded(pillion("status", "--json", **options)))["pid"] == daemon.pid
            )
            in_a_container = ["unshare", "--user", "--map-current-user", "--pid", "--fork"]
            succeeded(pillion("status", prefix=in_a_container, **options))
        finally:
            daemon.terminate()
    assert daemon.returncode == 0 and not any((tmp_path / "pillion").iterdir())


def test_serve_refuses_what_it_cannot_make_sense_of(tmp_path):
    def serve(*arguments):
        return pillion("serve", "--socket", tmp_path / "s", *arguments, cwd=tmp_path)

    assert_fails(serve("missing.onnx"), "missing.onnx", "No such file")
    assert_fails(serve(tmp_path), "no .onnx or .mxr file")
    (tmp_path / "pair.onnx").touch()
    assert_fails(serve("pair.onnx", FIXTURES / "pair.onnx"), 'both be called "pair"')
    assert_fails(pillion("serve", "--socket", tmp_path / ("s" * 120)), "107 bytes")


def test_a_missing_engine_says_how_to_get_it():
    environment = {**os.environ, "ORT_DYLIB_PATH": "/nowhere/libonnxruntime.so"}
    result = pillion("check", FIXTURES / "pair.onnx", env=environment)
    assert_fails(result, "/nowhere", "pip install onnxruntime")
