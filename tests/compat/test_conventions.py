"""What Triton does for a repository without being asked: batch axes, labels and defaults."""

import json
import subprocess

import numpy as np
import pytest
import repositories
import servers
from clients import Client, assert_same, floats
from differences import INVALID

STEP = """
import json
import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        self.args = args

    def execute(self, requests):
        return [self.answer(pb_utils.get_input_tensor_by_name(it, "IN")) for it in requests]

    def answer(self, given):
        seen = json.dumps({"shape": list(given.as_numpy().shape), "args": self.args})
        seen = np.full([*given.as_numpy().shape[:-1], 1], seen, object)
        outputs = {"OUT": 2 * given.as_numpy(), "SEEN": seen}
        return pb_utils.InferenceResponse([pb_utils.Tensor(*it) for it in outputs.items()])
"""
COMPLETING = """
    @staticmethod
    def auto_complete_config(config):
        config.set_max_batch_size(6)
        config.set_dynamic_batching()
        return config
"""


def tensors(rows, dims=3, labels=""):
    return f"""
        max_batch_size: {rows}
        input {{ name: "IN" data_type: TYPE_FP32 dims: [ {dims} ] }}
        output {{ name: "OUT" data_type: TYPE_FP32 dims: [ {dims} ] {labels} }}
        output {{ name: "SEEN" data_type: TYPE_STRING dims: [ {str(dims)[:-1]}1 ] }}
    """


def chain(rows, *models, labels=""):
    """It gives what the last of them has seen."""
    names = ["IN", *(f"after{at}" for at in range(len(models) - 1)), "OUT"]
    steps = [
        f"""step {{
            model_name: "{model}" model_version: -1
            input_map {{ key: "IN" value: "{taken}" }}
            output_map {{ key: "OUT" value: "{given}" }}
            {'output_map { key: "SEEN" value: "SEEN" }' if given == "OUT" else ""}
        }}"""
        for model, taken, given in zip(models, names, names[1:], strict=False)
    ]
    own = tensors(rows, labels=labels)
    return f'platform: "ensemble" {own} ensemble_scheduling {{ {" ".join(steps)} }}'


LABELS = 'label_filename: "labels"'
GROUPS = 'instance_group [ { kind: KIND_CPU }, { name: "named" } ] dynamic_batching {}'
STEPS = {
    "single": tensors(0),
    "rows": tensors(4, labels=LABELS),
    "any_rows": tensors(0, "-1, 3"),
    "grouped": tensors(4) + GROUPS,
    "completed": tensors(2),
}
ENSEMBLES = {
    "strips": chain(4, "single"),
    "adds": chain(0, "rows"),
    "passes": chain(4, "any_rows"),
    "alternates": chain(4, "single", "rows", "single", "rows"),
    "nested": chain(4, "adds"),
    "labelled": chain(4, "rows", labels=LABELS),
}
FILES = {
    **{f"{name}/config.pbtxt": f'backend: "python" {text}' for name, text in STEPS.items()},
    **{f"{name}/1/model.py": STEP + COMPLETING * (name == "completed") for name in STEPS},
    **{f"{name}/config.pbtxt": text for name, text in ENSEMBLES.items()},
    **{f"{name}/1/.keep": "" for name in ENSEMBLES},
    "rows/labels": "ant\nbee\ncat\n",
    "labelled/labels": "one\ntwo\nthree\n",
}
ROW = floats(1, 3, 2)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return repositories.make(tmp_path_factory.mktemp("conventions"), FILES)


@pytest.fixture(scope="module")
def both(repository):
    with servers.triton(repository) as triton, servers.pillion(repository) as pillion:
        yield {"triton": triton, "pillion": pillion}


@pytest.fixture(params=["triton", "pillion"])
def server(request, both):
    return both[request.param]


def seen_by(result):
    return json.loads(result.as_numpy("SEEN").flat[0])


@pytest.mark.parametrize(
    "model, sent, seen, factor",
    [
        ("strips", [1, 3], [3], 2),
        ("adds", [3], [1, 3], 2),
        ("passes", [2, 3], [2, 3], 2),
        ("passes", [1, 3], [1, 3], 2),
        ("alternates", [1, 3], [1, 3], 16),
        ("nested", [1, 3], [1, 3], 2),
    ],
)
def test_an_ensemble_adds_and_strips_the_batch_axis(client, model, sent, seen, factor):
    x = np.resize(ROW, sent)
    result = client.infer(model, {"IN": x})
    assert_same(result.as_numpy("OUT"), factor * x)
    assert seen_by(result)["shape"] == seen
    assert list(result.as_numpy("SEEN").shape) == [*sent[:-1], 1]


def test_several_rows_do_not_go_to_a_step_that_takes_one(client):
    with client.refused(INVALID, "IN"):
        client.infer("strips", {"IN": np.stack([ROW, ROW])})


@pytest.mark.parametrize(
    "model, label",
    [("alternates", ":bee"), ("nested", ":bee"), ("labelled", ":two"), ("strips", "")],
)
def test_an_output_keeps_the_labels_of_its_step(client, model, label):
    result = client.infer(model, {"IN": ROW[None]}, outputs=[client.output("OUT", class_count=1)])
    assert result.as_numpy("OUT").item().decode().endswith(f".000000:1{label}")


def within(ours, theirs):
    """`ours`, less the fields that this Triton is too old to have."""
    if isinstance(ours, dict):
        assert not any(ours[key] for key in ours.keys() - theirs.keys()), ours
        return {key: within(ours[key], theirs[key]) for key in ours if key in theirs}
    if isinstance(ours, list) and len(ours) == len(theirs):
        return list(map(within, ours, theirs))
    return ours


@pytest.mark.parametrize("model", ["single", "grouped", "completed", "adds"])
def test_every_default_is_filled_in(both, model):
    def described(server):
        with Client(server, "http") as client:
            x = ROW if model in ("single", "adds") else ROW[None]
            args = seen_by(client.infer(model, {"IN": x}))["args"]
            name = args.pop("model_instance_name")
            assert model != "grouped" or name in ("grouped_0_0", "named_0")
            args["model_config"] = json.loads(args["model_config"])
            return [client.config(model), args, model != "grouped" and name]

    theirs = described(both["triton"])
    assert within(described(both["pillion"]), theirs) == theirs


def test_check_takes_these_ensembles(repository):
    checked = subprocess.run([servers.PILLION, "check", repository], capture_output=True, text=True)
    assert checked.returncode == 0 and "warning" not in checked.stdout, checked.stdout
