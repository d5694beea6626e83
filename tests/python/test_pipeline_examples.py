"""The programs in examples/pipelines."""

import io
import os
import shutil
import sys
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import pillion
import pytest
from example_harness import EXAMPLES, call_at_once, serving
from harness import ROOT, direct
from PIL import Image, ImageDraw, ImageFont
from rapidocr import RapidOCR
from tokenizers import Tokenizer, Truncation

MINILM = [ROOT / ".cache/models/minilm.onnx", ROOT / ".cache/models/tokenizer.json"]
RESNET = ROOT / ".cache/resnet/resnet18.onnx"
DALI_PYTHON = ROOT / ".cache/dali/bin/python"

# Each has a size, and lines with their top left corner, their font's size and their angle.
PICTURES = [
    ((640, 480), []),
    ((400, 300), [("Invoice 20417", (40, 120), 36, 0)]),
    ((640, 480), [("This way up", (60, 60), 40, 0), ("Handle with care", (60, 300), 40, 180)]),
    ((300, 420), [(f"Platform {n}", (30, 70 * n - 40), 16 + 5 * n, 0) for n in range(1, 6)]),
    ((900, 740), [("The ferry leaves at nine, and the last bus meets it", (20, 300), 34, 0)]),
    ((500, 400), [("Coffee", (30, 150), 36, 0), ("4.50", (370, 150), 36, 0)]),
    ((520, 440), [("Slightly askew", (60, 120), 44, 8)]),
    ((160, 120), [("EXIT", (30, 35), 44, 0)]),
    ((480, 480), [("Keep left", (200, 90), 44, 270)]),
    ((760, 740), [("SALE", (130, 80), 180, 0), ("while stocks last", (250, 520), 22, 0)]),
]


def test_embed_agrees_with_each_text_run_alone(daemon):
    calls = [["Boil the pasta."], ["", "Ça coûte 5 €, à peu près."], ["far too long " * 60]]
    with serving(daemon, sys.executable, "embed.py", *MINILM):
        results = call_at_once(daemon, "embed", [{"text": texts} for texts in calls])
    run, tokenizer = direct(MINILM[0]), Tokenizer.from_file(MINILM[1]).compile()
    for texts, result in zip(calls, results, strict=True):
        assert list(result.stats.steps) == ["tokenize", "minilm", "pool"]
        for text, vector in zip(texts, result["vector"], strict=True):
            ids = np.array([tokenizer.encode(text, padding=None, truncation=Truncation(128)).ids])
            feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
            mean = run(feeds)["last_hidden_state"][0].mean(axis=0)
            np.testing.assert_allclose(vector, mean / np.linalg.norm(mean), atol=1e-4)


def draw(size, lines):
    picture, file = Image.new("RGB", size, "white"), io.BytesIO()
    for text, corner, height, angle in lines:
        font = ImageFont.load_default(height)
        ink = Image.new("L", font.getbbox(text)[2:])
        ImageDraw.Draw(ink).text((0, 0), text, fill=255, font=font)
        picture.paste("navy", corner, ink.rotate(angle, Image.Resampling.BICUBIC, expand=True))
    picture.save(file, "PNG")
    return file.getvalue()


@pytest.fixture
def start_ocr(start, tmp_path, monkeypatch):
    """Starts a daemon in a copy of the example's folder, with further settings."""
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    shutil.copytree(EXAMPLES / "ocr", tmp_path, dirs_exist_ok=True)

    def start_with(settings=""):
        with (tmp_path / "pillion.toml").open("a") as config:
            config.write(settings)
        return start(distribution("rapidocr").locate_file("rapidocr/models"))

    return start_with


def test_ocr_reads_what_rapidocr_reads(start_ocr):
    daemon, files = start_ocr(), [draw(*picture) for picture in PICTURES]
    rapidocr = RapidOCR(params={"Global.log_level": "error"})
    expected = [list(rapidocr(file).txts or []) for file in files]
    assert expected == [[text for text, *_ in lines] for _, lines in PICTURES]

    results = call_at_once(daemon, "ocr", [{"file": [file]} for file in files])
    assert [[line.decode() for line in result["text"]] for result in results] == expected
    upside_down = results[2].stats.steps
    assert (upside_down["read"].runs, upside_down["turn"].runs) == (2, 1)
    with pytest.raises(pillion.InvalidRequest, match="prepare.*not a picture"):
        call_at_once(daemon, "ocr", [{"file": [b"plain text"]}])


def test_ocr_batches_the_crops_of_different_callers(start_ocr):
    words = ["North", "East", "South"]
    wait_for_all = f"max_batch = {len(words)}\nmax_wait = '60s'\n"
    models = "ch_ppocr_mobile_v2.0_cls_mobile", "PP-OCRv6_rec_small"
    daemon = start_ocr("".join(f"[models.'{name}']\n{wait_for_all}" for name in models))
    files = [draw((240, 240), [(word, (40, 90), 30 + 8 * n, 0)]) for n, word in enumerate(words)]
    results = call_at_once(daemon, "ocr", [{"file": [file]} for file in files])
    for word, result in zip(words, results, strict=True):
        assert list(result["text"]) == [word.encode()]
        for step in result.stats.steps["classify"], result.stats.steps["read"]:
            assert (step.runs, step.batch_size) == (1, len(words))


def imagenet_pixels(path):
    """From a picture of 384 by 256, which needs no resizing."""
    middle = np.asarray(Image.open(path))[16:240, 80:304] / 255
    return np.float32((middle - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(2, 0, 1)


@pytest.mark.skipif(not DALI_PYTHON.exists(), reason="DALI is large; `make test-dali` installs it")
def test_dali_streams_pictures_into_a_classifier(daemon, client, tmp_path):
    folder, keys = tmp_path / "pictures", []
    for number in range(20):
        name = ["coffee", "chelsea", "chelsea"][number % 3]
        photograph = distribution("scikit-image").locate_file(f"skimage/data/{name}.png")
        keys.append(f"{name}/{number}.jpg")
        (folder / name).mkdir(parents=True, exist_ok=True)
        picture = Image.open(photograph).rotate(number - 10).resize((384, 256))
        picture.save(folder / keys[-1], subsampling=0)
    pixels = np.stack([imagenet_pixels(folder / key) for key in keys])

    with serving(daemon, DALI_PYTHON, "dali_loader.py", folder, RESNET):
        loader, classify = client.model("loader"), client.model("classify")
        for _ in loader.stream({"keys": keys}, prefetch=1):
            break
        loaded = list(loader.stream({"keys": keys}, prefetch=2))
        classified = list(classify.stream({"keys": keys}, prefetch=2))
        with pytest.raises(pillion.InvalidRequest, match="dogs/1.jpg"):
            list(classify.stream({"keys": ["dogs/1.jpg"]}))

    for parts in loaded, classified:
        assert [len(part["labels"]) for part in parts] == [8, 8, 4]
        labels = np.concatenate([part["labels"] for part in parts])
        assert list(labels) == [int(key.startswith("coffee")) for key in keys]
    images = np.concatenate([part["images"] for part in loaded])
    # Two JPEG decoders may differ by a few levels of 255.
    np.testing.assert_allclose(images, pixels, atol=0.06)
    logits = np.concatenate([part["logits"] for part in classified])
    np.testing.assert_allclose(logits, direct(RESNET)({"pixels": images})["logits"], atol=1e-3)
    cats, espresso = range(281, 286), 967
    for label, best in zip(labels, logits.argmax(axis=1), strict=True):
        assert best == espresso if label else best in cats
