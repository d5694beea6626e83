"""Trained models give the answers of ONNX Runtime called directly."""

import numpy as np
import pytest
from harness import FIXTURES, assert_agree, direct, sentence
from huggingface_hub import hf_hub_download

FULL_BATCHES = ["--max-batch", 4, "--max-wait", "60s"]
PICTURES = {"ocr_cls": (3, 48, 192), "ocr_det": (3, 96, 160), "ocr_rec": (3, 48, 320)}


def request(name, random, rows):
    if name == "minilm":
        return sentence(random, 12, rows)
    # Dark strokes on white, which a text model reacts to.
    pictures = np.ones((rows, *PICTURES[name]), np.float32)
    for picture in pictures:
        for left in random.integers(4, 150, 25):
            picture[:, random.integers(12, 20) : random.integers(26, 38), left : left + 2] = -1
    return {"x": pictures}


@pytest.mark.parametrize("name", ["minilm", *PICTURES])
def test_alone_batched_and_split(daemon, name):
    path, random = FIXTURES / f"{name}.onnx", np.random.default_rng(1)
    expect = direct(path)
    requests = [request(name, random, rows) for rows in (1, 2, 1)]

    daemon.load(path, "--max-batch", 4)
    for rows, batch_size in [(1, 1), (9, 4)]:
        feeds = request(name, random, rows)
        outputs, stats = daemon.infer(name, feeds)
        assert_agree(outputs, expect(feeds), 1e-4)
        assert stats["batch_size"] == batch_size

    daemon.load(path, *FULL_BATCHES)
    for feeds, (outputs, stats) in zip(requests, daemon.infer_at_once(name, requests), strict=True):
        assert_agree(outputs, expect(feeds), 1e-4)
        assert (stats["batch_size"], stats["batch_reason"]) == (4, "full")


def test_padded_sentences_of_different_lengths(daemon):
    path, random = FIXTURES / "minilm.onnx", np.random.default_rng(2)
    daemon.load(path, *FULL_BATCHES, "--pad", "{ axis = 1, buckets = [32, 64] }")
    requests, expect = [sentence(random, tokens) for tokens in (3, 9, 17, 32)], direct(path)
    answers = daemon.infer_at_once("minilm", requests)
    for feeds, (outputs, stats) in zip(requests, answers, strict=True):
        assert_agree(outputs, expect(feeds), 1e-4)
        assert stats["batch_size"] == 4


def test_a_dynamically_quantised_model_runs_each_request_whole(daemon):
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    assert "not batched: DynamicQuantizeLinear" in daemon.load(path, "--name", "q", *FULL_BATCHES)
    random, expect = np.random.default_rng(3), direct(path)
    requests = [sentence(random, 8, rows) for rows in (1, 6)]
    for feeds, (outputs, stats) in zip(requests, daemon.infer_at_once("q", requests), strict=True):
        assert_agree(outputs, expect(feeds))
        assert stats["batch_reason"] == "unbatched"
    outputs, _ = daemon.infer("q", sentence(random, 8, rows=0))
    assert outputs["last_hidden_state"].shape == (0, 8, 384)
