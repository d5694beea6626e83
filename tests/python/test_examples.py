"""The programs in examples/python. Every YOLO here is untrained, and has only a YOLO's shape."""

import re
import subprocess
import sys
import wave
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import voices
from harness import PATIENCE, ROOT, direct, save, succeeded
from PIL import Image
from tokenizers import Tokenizer

EXAMPLES = ROOT / "examples/python"
MINILM = [ROOT / ".cache/models/minilm.onnx", ROOT / ".cache/models/tokenizer.json"]
SIDE, CLASSES, STRIDES = 64, 2, (8, 16, 32)
TEXTS = ["The cat sleeps on the sofa.", "Interest rates rose again in March.", "Boil the pasta."]


def example(daemon, name, *arguments):
    command = [sys.executable, EXAMPLES / name, *arguments]
    options = {"capture_output": True, "text": True, "timeout": PATIENCE}
    return succeeded(subprocess.run(command, env=daemon.environment, **options))


def test_embeddings_agree_with_each_text_run_alone(daemon):
    vectors = np.loadtxt(example(daemon, "embeddings.py", *MINILM, *TEXTS).splitlines())
    run, tokenizer = direct(MINILM[0]), Tokenizer.from_file(MINILM[1]).compile()
    for text, vector in zip(TEXTS, vectors, strict=True):
        ids = np.array([tokenizer.encode(text, padding=None).ids])
        feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        mean = run(feeds)["last_hidden_state"][0].mean(axis=0)
        np.testing.assert_allclose(vector, mean / np.linalg.norm(mean), atol=1e-4)


def test_search_finds_a_line_by_its_meaning(daemon, tmp_path):
    (tmp_path / "lines").write_text("\n\n".join(TEXTS))
    found = example(daemon, "search.py", *MINILM, tmp_path / "lines", "what did the bank decide?")
    assert found.splitlines()[0].endswith(TEXTS[1])


def seeded_yolo(path):
    random, channels = np.random.default_rng(0), 3 * (5 + CLASSES)
    outputs = ", ".join(f"float[N,{channels},{SIDE // s},{SIDE // s}] head{s}" for s in STRIDES)
    nodes = "\n".join(f"head{s} = Conv<strides = [{s}, {s}]>(images, w{s})" for s in STRIDES)
    weights = {f"w{s}": np.float32(random.normal(0, 1 / s, (channels, 3, s, s))) for s in STRIDES}
    return save(path, f"(float[N,3,{SIDE},{SIDE}] images) => ({outputs}) {{ {nodes} }}", **weights)


def test_an_untrained_yolo_with_three_outputs_is_batched_across_clients(daemon, tmp_path):
    model, clients = seeded_yolo(tmp_path / "yolo.onnx"), range(4)
    for client in clients:
        blocks = np.random.default_rng(client).integers(0, 256, (6, 8, 3), np.uint8)
        Image.fromarray(blocks).resize((200 + 40 * client, 150)).save(tmp_path / f"{client}.png")

    def detect(client, *flags):
        pictures = tmp_path / f"{client}.png", tmp_path / f"boxes{client}.png"
        return example(daemon, "yolo.py", model, *pictures, *flags)

    with ThreadPoolExecutor(len(clients)) as pool:
        flags = "--max-batch", str(len(clients)), "--max-wait", "60s"
        together = list(pool.map(lambda client: detect(client, *flags), clients))
    (served,) = daemon.models().values()
    assert (served["requests"], served["batches"]) == (len(clients), 1)
    assert all(together) and len(set(together)) == len(clients)
    assert together == [detect(client) for client in clients]


def known_outputs(layout):
    """A cat of 16 by 30 about (20, 28), a weaker one a little aside, and a dog on that."""
    if layout in ("v5", "v8"):
        table = np.zeros((252, 7))
        table[:3] = [
            [20, 28, 16, 30, 0.9, 1, 0],
            [22, 28, 16, 30, 0.8, 1, 0],
            [22, 28, 16, 30, 0.7, 0, 1],
        ]
        return [
            table if layout == "v5" else np.hstack([table[:, :4], table[:, 5:] * table[:, 4:5]]).T
        ]
    heads = [np.full((3, SIDE // stride, SIDE // stride, 7), -20.0) for stride in STRIDES]
    cells = {
        (1, 3, 2): [0.5, 0.5, 0.5, 0.5, 0.9, 1, 0],
        (1, 3, 3): [0.125, 0.5, 0.5, 0.5, 0.8, 1, 0],
        (0, 3, 2): [0.625, 0.5, (16 / 10) ** 0.5 / 2, (30 / 13) ** 0.5 / 2, 0.7, 0, 1],
    }
    for cell, values in cells.items():
        chances = np.clip(values, 1e-6, 1 - 1e-6)
        heads[0][cell] = np.log(chances / (1 - chances))
    if layout == "heads":
        return heads
    return [head.transpose(0, 3, 1, 2).reshape(21, *head.shape[1:3]) for head in reversed(heads)]


@pytest.mark.parametrize("layout", ["v5", "v8", "heads", "convolutions"])
def test_yolo_puts_known_boxes_back_on_the_picture(daemon, tmp_path, layout):
    tables = {f"t{at}": np.float32(table[None]) for at, table in enumerate(known_outputs(layout))}
    outputs = ", ".join(f"float{list(table.shape)} o{name}" for name, table in tables.items())
    nodes = "\n".join(f"o{name} = Identity({name})" for name in tables)
    text = f"(float[1,3,{SIDE},{SIDE}] images) => ({outputs}) {{ {nodes} }}"
    model = onnx.load(save(tmp_path / "m.onnx", text, **tables))
    onnx.helper.set_model_props(model, {"names": "{0: 'cat', 1: 'dog'}"})
    onnx.save(model, tmp_path / "m.onnx")
    # A quarter of its size fits the model, with 8 pixels of margin above.
    Image.new("L", (256, 192)).save(tmp_path / "in.png")

    found = example(daemon, "yolo.py", *(tmp_path / name for name in ("m.onnx", "in.png", "o.png")))
    assert found == "48 20 112 140 0.90 cat\n56 20 120 140 0.70 dog\n"
    assert Image.open(tmp_path / "o.png").getpixel((48, 100)) == (255, 0, 0)


def test_speech_is_found_in_several_files_at_once(daemon, tmp_path):
    def record(name, rate, channels, *parts):
        with wave.open(str(tmp_path / name), "wb") as file:
            file.setparams((channels, 2, rate, 0, "NONE", ""))
            file.writeframes(np.int16(np.repeat(np.concatenate(parts), channels) * 32767))
        return tmp_path / name

    files = [
        record("early.wav", 16_000, 1, voices.speak(1, 2), np.zeros(32_000)),
        record("late.wav", 44_100, 2, np.zeros(88_200), voices.speak(2, 2, 44_100)),
        record("quiet.wav", 8_000, 1, np.zeros(8_000)),
    ]
    early, late, quiet = example(daemon, "speech.py", voices.SILERO, *files).splitlines()
    for line, (start, end) in [(early, (0, 2)), (late, (2, 4))]:
        times = [float(it) for it in re.findall(r"\d+\.\d\d", line.rpartition(": ")[2])]
        assert start <= times[0] < start + 0.6 and end - 0.6 < times[-1] < end + 0.6, line
    assert quiet == f"{files[2]}: no speech"
