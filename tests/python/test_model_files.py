"""A broken model file fails its own load and nothing else."""

import os
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from harness import FIXTURES, MIGRAPHX_RUN, PILLION, assert_agree, assert_fails, direct, save
from make_models import build

PAIR = FIXTURES / "pair.onnx"
FEEDS = {"a": np.ones((2, 3), np.float32), "b": np.full((2, 3), 3, np.float32)}


def short_weight():
    model = onnx.load(PAIR)
    model.graph.initializer[0].raw_data = b"\0" * 4
    return model.SerializeToString()


def external_at(location):
    model = onnx.load(FIXTURES / "external.onnx", load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    return model.SerializeToString()


BROKEN = {
    "empty": (b"", "0 bytes"),
    "text": (b"<html>Not Found</html>", "not an ONNX file"),
    "pointer": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "truncated": (PAIR.read_bytes()[:100], "damaged"),
    "unknown_operator": (PAIR.read_bytes().replace(b"MatMul", b"MatMux"), "MatMux"),
    "short_weight": (short_weight(), "takes 24 bytes, but 4 are stored"),
    "no_weights": (external_at("missing.weights"), "missing.weights"),
    "weights_above": (external_at("../pair.weights"), "inside the model's folder"),
    "weights_elsewhere": (external_at("/pair.weights"), "inside the model's folder"),
}


def test_broken_files_in_a_folder_leave_the_others_serving(start, tmp_path):
    folder = tmp_path / "models"
    folder.mkdir()
    for name, (content, _) in BROKEN.items():
        (folder / f"{name}.onnx").write_bytes(content)
    shutil.copy(PAIR, folder / "zz_good.onnx")
    daemon = start(folder)

    assert_agree(daemon.infer("zz_good", FEEDS)[0], direct(PAIR)(FEEDS))
    models = daemon.models()
    for name, (_, reason) in BROKEN.items():
        assert models[name]["state"] == "failed" and reason in models[name]["error"]
        assert_fails(daemon.run("infer", name), "ModelError", reason)
    checked = daemon.run("check", folder)
    assert_fails(checked, f"{len(BROKEN)} of {len(BROKEN) + 1} models failed")
    assert "zz_good runs on onnxruntime" in checked.stdout


def test_external_weights_are_read_checked_and_part_of_the_content(daemon, tmp_path):
    for name in ("external.onnx", "external.weights"):
        shutil.copy(FIXTURES / name, tmp_path)
    daemon.load("external.onnx")
    assert_agree(daemon.infer("external", FEEDS)[0], direct(PAIR)(FEEDS))

    (tmp_path / "new").write_bytes(bytes(24))
    (tmp_path / "new").replace(tmp_path / "external.weights")
    daemon.load("external.onnx")
    assert not daemon.infer("external", FEEDS)[0]["mixed"].any()

    (tmp_path / "external.weights").write_bytes(bytes(8))
    assert_fails(daemon.run("load", "external.onnx"), "needs 24 bytes", "has 8")


@pytest.mark.parametrize("in_node", [False, True])
def test_large_external_weights(daemon, tmp_path, in_node):
    table = np.arange(1 << 20, dtype=np.float32).reshape(1024, 1024)
    model = build("(int64[N] i) => (float[N,1024] y) { y = Gather(table, i) }", {"table": table})
    if in_node:
        value = model.graph.initializer.pop()
        model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["table"], value=value))
    options = {"save_as_external_data": True, "location": "big.weights", "convert_attribute": True}
    onnx.save(model, tmp_path / "big.onnx", **options)
    daemon.load("big.onnx")
    if not in_node:
        # Exporting again writes over the file while the model is being served.
        (tmp_path / "big.weights").write_bytes(b"")
    assert_agree(daemon.infer("big", {"i": np.array([1000])})[0], {"y": table[[1000]]})


def test_a_model_that_is_not_all_tensors_is_refused_by_name(daemon, tmp_path):
    text = "(float[N] x) => (seq(float[N]) y) { y = SequenceConstruct(x) }"
    assert_fails(daemon.run("load", save(tmp_path / "m.onnx", text)), '"y" is a sequence')


def test_a_crash_while_a_model_opens_fails_that_load_only(daemon):
    daemon.load(PAIR)
    threads, children = Path(f"/proc/{daemon.serving()[0]}/task"), []
    command = [PILLION, "load", FIXTURES / "minilm.onnx"]
    load = subprocess.Popen(command, env=daemon.environment, stderr=subprocess.PIPE, text=True)
    while not children:
        assert load.poll() is None
        children = [child for thread in threads.iterdir() for child in children_of(thread)]
        time.sleep(0.002)
    os.kill(int(children[0]), signal.SIGABRT)
    assert "crashed (signal: 6 (SIGABRT)" in load.communicate()[1]
    assert list(daemon.models()) == ["pair"]
    assert_agree(daemon.infer("pair", FEEDS)[0], direct(PAIR)(FEEDS))


def children_of(thread):
    try:
        return (thread / "children").read_text().split()
    except OSError:
        return []


@pytest.mark.parametrize(("engine", "count"), [("onnxruntime", 150), ("migraphx-ref", 25)])
def test_random_damage_never_harms_the_daemon(start, tmp_path, engine, count):
    daemon, dice = start("--engine", engine, prefix=[MIGRAPHX_RUN]), random.Random(1)
    daemon.load(PAIR)
    for _ in range(count):
        content = bytearray(PAIR.read_bytes())
        content[dice.randrange(len(content))] = dice.choice([0, 1, 2, 127, dice.randrange(256)])
        (tmp_path / "damaged.onnx").write_bytes(content)
        result = daemon.run("load", "damaged.onnx")
        assert result.returncode == 0 or "ModelError" in result.stderr, result.stderr
    assert_agree(daemon.infer("pair", FEEDS)[0], direct(PAIR)(FEEDS))
