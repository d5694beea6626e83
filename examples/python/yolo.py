"""Draws what your own YOLO model finds in a picture.

Usage: yolo.py MODEL.onnx PICTURE OUTPUT.png

It takes YOLOv5's [N, boxes, 5 + classes], YOLOv8's [N, 4 + classes, boxes], or YOLOv5's three raw
heads. Export with a free first axis, and pictures from many processes share batches.
"""

import argparse
import ast
from typing import Any

import numpy as np
import pillion
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageOps

Array = NDArray[Any]

# Raw heads do not carry their anchors. These are YOLOv5's, in pixels, for the finest grid first.
ANCHORS = np.reshape(
    [10, 13, 16, 30, 33, 23, 30, 61, 62, 45, 59, 119, 116, 90, 156, 198, 373, 326], (3, 3, 1, 1, 2)
)


def letterbox(picture: Image.Image, width: int, height: int) -> tuple[Array, float, Array]:
    """Centres it on grey in its own proportions. Gives the input, the scale and the margins."""
    scale = min(width / picture.width, height / picture.height)
    size = max(1, round(picture.width * scale)), max(1, round(picture.height * scale))
    left, top = (width - size[0]) // 2, (height - size[1]) // 2
    canvas = Image.new("RGB", (width, height), (114, 114, 114))
    canvas.paste(picture.resize(size, Image.Resampling.BILINEAR), (left, top))
    return np.asarray(canvas).transpose(2, 0, 1)[None] / 255, scale, np.array([left, top] * 2)


def decode_head(head: Array, anchors: Array, width: int) -> Array:
    """From [3, rows, columns, 5 + classes] or [3 * (5 + classes), rows, columns] to boxes."""
    if head.ndim == 3:
        head = head.reshape(3, -1, *head.shape[1:]).transpose(0, 2, 3, 1)
    values = (1 + np.tanh(head / 2)) / 2
    rows, columns = head.shape[1:3]
    cells = np.stack(np.meshgrid(range(columns), range(rows)), axis=-1)
    values[..., :2] = (values[..., :2] * 2 - 0.5 + cells) * (width / columns)
    values[..., 2:4] = (values[..., 2:4] * 2) ** 2 * anchors
    return np.reshape(values, (-1, head.shape[-1]))


def decode(outputs: list[Array], width: int) -> tuple[Array, Array]:
    """Gives one picture's boxes by their corners, and each box's score for each class."""
    if outputs[0].ndim == 2:
        table = outputs[0]
    elif len(outputs) == 3:
        heads = zip(sorted(outputs, key=lambda head: -head.size), ANCHORS, strict=True)
        table = np.concatenate([decode_head(head, anchors, width) for head, anchors in heads])
    else:
        raise SystemExit(f"expected YOLO's outputs, got {[output.shape for output in outputs]}")
    # There are more boxes than classes, so the longer axis tells the two layouts apart.
    is_v8 = table.shape[0] < table.shape[1]
    table = table.T if is_v8 else table
    scores = table[:, 4:] if is_v8 else table[:, 5:] * table[:, 4:5]
    centres, halves = table[:, :2], table[:, 2:4] / 2
    return np.hstack([centres - halves, centres + halves]), scores


def suppress(boxes: Array, scores: Array, threshold: float, overlap: float = 0.45) -> list[int]:
    """Non-maximum suppression: drops each box that overlaps a better one of its class."""
    best, classes = scores.max(axis=1), scores.argmax(axis=1)
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    waiting, kept = np.argsort(-best)[: np.count_nonzero(best >= threshold)], []
    while waiting.size:
        first, waiting = waiting[0], waiting[1:]
        kept.append(int(first))
        starts = np.maximum(boxes[first, :2], boxes[waiting, :2])
        shared = (np.minimum(boxes[first, 2:], boxes[waiting, 2:]) - starts).clip(0).prod(axis=1)
        is_apart = shared <= overlap * (areas[first] + areas[waiting] - shared)
        waiting = waiting[is_apart | (classes[waiting] != classes[first])]
    return kept


def main() -> None:
    """Prints each box as left, top, right, bottom, score and class, and draws it."""
    parser = argparse.ArgumentParser(description="Draws what a YOLO model finds in a picture.")
    for name in ("model", "picture", "output"):
        parser.add_argument(name)
    parser.add_argument("--size", type=int, default=640, help="if the model does not fix it")
    parser.add_argument("--threshold", type=float, default=0.25)
    parser.add_argument("--max-batch", type=int, default=8)
    parser.add_argument("--max-wait", help="for other processes' pictures, such as 5ms")
    arguments = parser.parse_args()

    settings = {"max_batch": arguments.max_batch, "max_wait": arguments.max_wait}
    model = pillion.connect().load(arguments.model, **settings)
    shape = model.inputs[0].shape or (-1, 3, -1, -1)
    height, width = (length if length > 0 else arguments.size for length in shape[-2:])
    picture = ImageOps.exif_transpose(Image.open(arguments.picture)).convert("RGB")
    pixels, scale, margins = letterbox(picture, width, height)
    result = model.infer(pixels.astype(model.inputs[0].dtype))
    boxes, scores = decode([output[0].astype(np.float32) for output in result.values()], width)

    # Ultralytics stores the classes' names in the file.
    names = dict(ast.literal_eval(model.metadata.get("names", "{}")))
    pen = ImageDraw.Draw(picture)
    for at in suppress(boxes, scores, arguments.threshold):
        box = ((boxes[at] - margins) / scale).clip(0, picture.size * 2).round().astype(int).tolist()
        kind = int(scores[at].argmax())
        label = f"{scores[at, kind]:.2f} {names.get(kind, kind)}"
        pen.rectangle(box, outline="red", width=2)
        pen.text((box[0] + 4, box[1] + 2), label, fill="red")
        print(*box, label)
    picture.save(arguments.output)


if __name__ == "__main__":
    main()
