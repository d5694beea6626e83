"""Puts a daemon under load, and saves what `pillion top` prints as a picture.

draw_top.py PILLION MINILM RESNET PICTURE.svg
"""

import itertools
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from html import escape
from pathlib import Path

import numpy as np
import pillion

# The daemon tunes its batches and threads meanwhile.
SECONDS_TO_SETTLE = 15
FONT_SIZE, COLUMN, LINE, MARGIN = 14, 8.4, 20, 18


def embed(name: str, path: str) -> None:
    """A web worker, which embeds one short sentence after another."""
    model = pillion.connect(name=name, timeout=60).load(path, name="minilm")
    ids = np.random.default_rng().integers(1000, 30000, (1, 12))
    mask, types = np.ones_like(ids), np.zeros_like(ids)
    while True:
        model.infer({"input_ids": ids, "attention_mask": mask, "token_type_ids": types})


def classify(name: str, path: str) -> None:
    """A camera, which sends five frames a second."""
    client = pillion.connect(name=name, timeout=60)
    model, frame = client.load(path, name="resnet18"), client.empty((1, 3, 224, 224), "float32")
    while True:
        frame[...] = np.random.default_rng().random(frame.shape, np.float32)
        model.infer(frame)
        time.sleep(-time.monotonic() % 0.2)


def capture(program: str, minilm: str, resnet: str) -> list[str]:
    jobs = [(embed, f"search-{number}", minilm) for number in range(1, 5)]
    jobs += [(classify, f"camera-{number}", resnet) for number in range(1, 3)]
    workers = [multiprocessing.Process(target=job, args=rest) for job, *rest in jobs]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PILLION_SOCKET"] = f"{folder}/socket"
        with subprocess.Popen([program, "serve"]) as daemon:
            try:
                for worker in workers:
                    worker.start()
                time.sleep(SECONDS_TO_SETTLE)
                shown = subprocess.check_output([program, "top", "--once", "--interval=3s"])
                if not all(worker.is_alive() for worker in workers):
                    sys.exit("a client has failed")
            finally:
                for child in multiprocessing.active_children():
                    child.kill()
                daemon.terminate()
    return shown.decode().splitlines()


def draw(lines: list[str]) -> str:
    width = round(2 * MARGIN + COLUMN * max(map(len, lines)))
    height = 2 * MARGIN + LINE * len(lines)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}"'
        f' font-family="Menlo, DejaVu Sans Mono, Consolas, monospace" font-size="{FONT_SIZE}"'
        ' style="white-space: pre">',
        "<title>pillion top</title>",
        '<rect width="100%" height="100%" rx="8" fill="#16181d"/>',
    ]
    # As on a terminal, the first line of each section is bold.
    for number, (above, line) in enumerate(itertools.pairwise(["", *lines])):
        style = 'fill="#c5cad3"' if above else 'fill="#fff" font-weight="bold"'
        place = f'x="{MARGIN}" y="{MARGIN + FONT_SIZE + LINE * number}"'
        if line:
            fit = f'textLength="{COLUMN * len(line):.0f}" xml:space="preserve"'
            parts.append(f"<text {place} {style} {fit}>{escape(line)}</text>")
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    *arguments, picture = sys.argv[1:]
    Path(picture).write_text(draw(capture(*arguments)))
