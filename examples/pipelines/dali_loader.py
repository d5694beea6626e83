"""Serves `loader`, a DALI pipeline on the CPU, and `classify`, which feeds a model from it.

Usage: dali_loader.py FOLDER resnet18.onnx

FOLDER has a folder of JPEG files for each class. A key is a path within it, such as `cats/1.jpg`,
and its label is the place of its class in alphabetical order.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pillion
from numpy.typing import NDArray
from nvidia import dali

BATCH, SIDE = 8, 224
MEAN, DEVIATION = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]

parser = argparse.ArgumentParser(description="Serves `loader` and `classify` until interrupted.")
parser.add_argument("folder", type=Path)
parser.add_argument("model")
arguments = parser.parse_args()
files = {bytes(path.relative_to(arguments.folder)): path for path in arguments.folder.glob("*/*")}
classes = sorted({path.parent for path in files.values()})
client = pillion.connect()


def read(paths: list[Path]) -> Iterator[tuple[list[NDArray[np.uint8]], NDArray[np.int64]]]:
    for start in range(0, len(paths), BATCH):
        some = paths[start : start + BATCH]
        labels = np.array([classes.index(path.parent) for path in some])
        yield [np.fromfile(path, np.uint8) for path in some], labels


def decoder(paths: list[Path]) -> Any:
    """It works two batches ahead, on threads of its own."""
    graph = dali.Pipeline(BATCH, num_threads=2, device_id=None, prefetch_queue_depth=2)
    with graph:
        jpegs, labels = dali.fn.external_source(read(paths), num_outputs=2)
        images = dali.fn.resize(dali.fn.decoders.image(jpegs), resize_shorter=256)
        images = dali.fn.crop_mirror_normalize(images, crop=(SIDE, SIDE), mean=MEAN, std=DEVIATION)
        graph.set_outputs(images, labels)
    return graph


@client.provide(
    "loader",
    inputs={"keys": ("bytes", (-1,))},
    outputs={"images": ("float32", (-1, 3, SIDE, SIDE)), "labels": ("int64", (-1,))},
)
def loader(keys: NDArray[Any]) -> Iterator[dict[str, Any]]:
    if unknown := [key for key in keys if key not in files]:
        raise pillion.InvalidRequest(f"no picture has the key {unknown[0]!r}")
    graph = decoder([files[key] for key in keys])
    for _ in range(0, len(keys), BATCH):
        images, labels = graph.run()
        yield {"images": images.as_array(), "labels": labels.as_array()}


classifier = client.load(arguments.model, name="classifier")

# Nothing collects the loader's parts, so the pipeline streams too.
pipeline = pillion.Pipeline("classify")
part = pipeline.model("loader")(keys=pipeline.input("keys"))
scores = pipeline.model(classifier)(pixels=part["images"])
pipeline.outputs(logits=scores["logits"], labels=part["labels"])
client.load(pipeline)

print("serving loader and classify", flush=True)
client.run_providers()
