"""Small models with the outputs of each type that Frigate knows, and the boxes that they show.

Each sees the same scene, with every score multiplied by the picture's brightness. So an answer
tells whose picture it was for.
"""

import numpy as np
from make_models import build

HEIGHT, WIDTH = 64, 96
STRIDES = 8, 16, 32
CLASSES = 3
# The class, the score, and in pixels the centre and the size. A higher score is not listed first.
SEEN = [(1, 0.8, (20, 12, 24, 16)), (2, 0.95, (72, 40, 36, 44)), (0, 0.7, (44, 52, 14, 20))]
DOUBLE = (0, 0.75, (21, 13, 24, 16))
FAINT = (1, 0.3, (8, 56, 8, 8))
SCENE = [*SEEN, DOUBLE, FAINT]
SIZE = np.array([WIDTH, HEIGHT, WIDTH, HEIGHT])


def corners(box):
    x, y, width, height = box
    return np.array([x - width / 2, y - height / 2, x + width / 2, y + height / 2])


def picture(brightness):
    return np.full((1, 3, HEIGHT, WIDTH), brightness, np.float32)


def expected(brightness):
    """For a brightness from 0.6 to 1."""
    rows = np.zeros((20, 6), np.float32)
    for at, (label, score, box) in enumerate(sorted(SEEN, key=lambda it: -it[1])):
        left, top, right, bottom = corners(box) / SIZE
        rows[at] = label, score * brightness, top, left, bottom, right
    return rows


def model(outputs, tables, nodes="", inputs="", rows="N"):
    """Each table is a pair of arrays, and gives the first plus the second times the brightness."""
    text, weights = ["mean = ReduceMean<axes = [1, 2, 3]>(images)"], {}
    for name, (fixed, scaled) in tables.items():
        weights[f"{name}_axes"] = np.array([-1] + [1] * fixed.ndim)
        weights[f"{name}_fixed"], weights[f"{name}_scaled"] = np.float32([[fixed], [scaled]])
        text += [
            f"{name}_mean = Reshape(mean, {name}_axes)",
            f"{name}_part = Mul({name}_mean, {name}_scaled)",
            f"{name} = Add({name}_part, {name}_fixed)",
        ]
    signature = f"(float[{rows},3,{HEIGHT},{WIDTH}] images{inputs}) => ({outputs})"
    return build(f"{signature} {{ {' '.join(text)} {nodes} }}", weights).SerializeToString()


def yolov8(rows="N"):
    fixed, scaled = np.zeros((2, 4 + CLASSES, 30))
    for at, (label, score, box) in enumerate(SCENE):
        fixed[:4, 5 * at], scaled[4 + label, 5 * at] = box, score
    return model(f"float[{rows},7,30] found", {"found": (fixed, scaled)}, rows=rows)


def yolov7():
    anchors = [[(12, 16), (19, 36), (40, 28)], [(36, 75), (76, 55), (72, 146)], [(142, 110)]]
    heads = [np.zeros((2, 3, 85, HEIGHT // stride, WIDTH // stride)) for stride in STRIDES]
    places = (0, 1), (1, 2), (2, 0), (0, 2), (0, 0)
    for (level, anchor), (label, score, box) in zip(places, SCENE, strict=True):
        cell, offset = np.divmod(np.array(box[:2]) / STRIDES[level], 1)
        fixed, scaled = heads[level][:, anchor, :, int(cell[1]), int(cell[0])]
        fixed[:2] = (offset + 0.5) / 2
        fixed[2:4] = np.sqrt(np.divide(box[2:], anchors[level][anchor])) / 2
        fixed[4], scaled[5 + label] = 0.96, score / 0.96
    tables = {f"head{at}": it.reshape(2, 255, *it.shape[3:]) for at, it in enumerate(heads)}
    outputs = [f"float[N,255,{it.shape[2]},{it.shape[3]}] {name}" for name, it in tables.items()]
    return model(", ".join(outputs), tables)


def yolox():
    heads = [np.zeros((2, HEIGHT // stride, WIDTH // stride, 5 + CLASSES)) for stride in STRIDES]
    for level, (label, score, box) in zip([0, 2, 1, 1, 0], SCENE, strict=True):
        cell, offset = np.divmod(np.array(box[:2]) / STRIDES[level], 1)
        fixed, scaled = heads[level][:, int(cell[1]), int(cell[0])]
        fixed[:4] = *offset, *np.log(np.array(box[2:]) / STRIDES[level])
        fixed[4], scaled[5 + label] = 0.96, score / 0.96
    table = np.concatenate([head.reshape(2, -1, 5 + CLASSES) for head in heads], axis=1)
    return model("float[N,126,8] found", {"found": table})


def yolonas():
    """Its graph has dropped the double and the faint one, and fills up with the class -1."""
    fixed, scaled = np.full((25, 7), -1.0), np.zeros((25, 7))
    for at, (label, score, box) in enumerate(sorted(SEEN, key=lambda it: -it[1])):
        fixed[at], scaled[at, 5] = (0, *corners(box), 0, label), score
    nodes = "found = Flatten<axis = 2>(each)"
    return model("float[M,7] found", {"each": (fixed, scaled)}, nodes, rows=1)


def rfdetr():
    """The logits are those of chances that add up to 1, the first being that of no object."""
    boxes, (fixed, scaled) = np.zeros((2, 9, 4)), np.full((2, 9, 1 + CLASSES), 1e-9)
    fixed[:, 0] = 1
    for at, (label, score, box) in enumerate(SCENE):
        boxes[0, at], scaled[at, 0], scaled[at, 1 + label] = box / SIZE, -score, score
    tables = {"dets": boxes, "chances": (fixed, scaled)}
    return model("float[N,9,4] dets, float[N,9,4] labels", tables, "labels = Log(chances)")


def dfine():
    """As the real one does, it scales its boxes by its second input, repeated."""
    classes, fractions, scores = np.zeros((2, 9)), np.zeros((2, 9, 4)), np.zeros((2, 9))
    for at, (label, score, box) in enumerate(SCENE):
        classes[0, at], fractions[0, at], scores[1, at] = label, corners(box) / SIZE, score
    nodes = """
        labels = Cast<to = 7>(classes)
        sizes = Cast<to = 1>(orig_target_sizes)
        twice = Concat<axis = 1>(sizes, sizes)
        middle = Constant<value_ints = [1]>()
        scale = Unsqueeze(twice, middle)
        boxes = Mul(fractions, scale)
    """
    outputs = "int64[N,9] labels, float[N,9,4] boxes, float[N,9] scores"
    tables = {"classes": classes, "fractions": fractions, "scores": scores}
    return model(outputs, tables, nodes, ", int64[N,2] orig_target_sizes")


MODELS = {
    yolov8: "yologeneric",
    yolov7: "yologeneric",
    yolox: "yolox",
    yolonas: "yolonas",
    rfdetr: "rfdetr",
    dfine: "dfine",
}
