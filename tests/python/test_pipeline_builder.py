"""Pipelines that are built in Python."""

import pickle
import tomllib

import numpy as np
import pillion
import pytest
from harness import FIXTURES, providing, save, succeeded

ROWS = ("float32", (-1, 2))


def test_models_are_called_on_placeholders(client, double):
    p = pillion.Pipeline("octuple")
    twice = double(p.input("x"))["y"]
    four_times = p.model("double")(x=twice)["y"]
    p.outputs(twice=twice, last=p.model(double)({"x": four_times}, step="last")["y"])
    model = client.load(p)
    result = model.infer([[1, 2]])
    assert {name: y.tolist() for name, y in result.items()} == {
        "twice": [[2, 4]],
        "last": [[8, 16]],
    }
    assert (model.name, model.streams) == ("octuple", False)

    steps = pickle.loads(pickle.dumps(result)).stats.steps
    assert sorted(steps) == ["double", "double_2", "last"]
    assert all((step.runs, step.batch_size) == (1, 1) for step in steps.values())
    assert steps["last"].compute_us > 0

    cached = client.load(p, name="cached", cache="1 MiB")
    reasons = [cached.infer([[1, 2]]).stats.batch_reason for _ in range(2)]
    assert cached.name == "cached" and reasons[0] != reasons[1] == "cached"


def test_a_model_without_a_name_can_be_a_step(client):
    p = pillion.Pipeline("unnamed")
    p.outputs(y=client.load(FIXTURES / "double.onnx")(x=p.input("x"))["y"])
    model = client.load(p)
    del p
    assert model.infer([[1, 2]])["y"].tolist() == [[2, 4]]


def test_fan_out_conditions_and_collecting(client, double):
    @client.provide("split", inputs={"x": ROWS}, outputs={"row": ROWS, "is_big": ("bool", (1,))})
    def split(x):
        for row in x:
            yield {"row": row[None], "is_big": [row[0] > 1]}

    p = pillion.Pipeline("big")
    parts = p.model("split")(x=p.input("x", *ROWS))
    row, is_big = parts["row"], parts["is_big"]
    big = double(x=row, when=is_big, otherwise={"y": row}, step="big")
    small = double(x=row, unless=is_big, cache="1 MiB", step="small")
    joined = p.collect({"big": big["y"]}, small=small["y"])
    p.outputs({"big": joined["big"]}, small=joined["small"])
    with providing(client):
        result = client.load(p).infer([[1, 1], [2, 2], [3, 3]])
    assert result["big"].tolist() == [[1, 1], [4, 4], [6, 6]]
    assert result["small"].tolist() == [[2, 2]]
    assert [result.stats.steps[name].runs for name in ("big", "small")] == [2, 1]


def test_any_name_survives_toml():
    name = "a.b/c:0 \"'\\\n\t\x7f\0é😀]"
    p = pillion.Pipeline(name, cache=4096)
    x, plain = p.input(name, "bytes", (-1,)), p.input("a_b_c_0_")
    first = p.model(name)({name: x}, when=plain, otherwise={name: x})
    second = p.model(name)({"step": first[name]})
    p.outputs({name: second[name]})
    assert (first.name, second.name) == ("a_b_c_0__2", "a_b_c_0__3")
    assert tomllib.loads(p.to_toml())["pipelines"] == {
        name: {
            "cache": 4096,
            "inputs": {name: {"dtype": "bytes", "shape": [-1]}, "a_b_c_0_": {}},
            "outputs": {name: f"{second.name}.{name}"},
            "steps": {
                first.name: {
                    "model": name,
                    "inputs": {name: name},
                    "when": "a_b_c_0_",
                    "otherwise": {name: name},
                },
                second.name: {"model": name, "inputs": {"step": f"{first.name}.{name}"}},
            },
        }
    }


def test_its_toml_is_checked_and_served(start, tmp_path):
    given, made = "in.put:0", "/head/sigmoid_0.tmp_0"
    text = f'(float[N,2] "{given}") => (float[N,2] "{made}") {{ "{made}" = Neg("{given}") }}'
    save(tmp_path / "negate.onnx", text)
    p = pillion.Pipeline("thrice.v1")
    tensor = p.input(given, *ROWS)
    for _ in range(3):
        tensor = p.model("negate.v1")({given: tensor})[made]
    p.outputs({made: tensor})
    config = tmp_path / "pillion.toml"
    config.write_text(f'[models."negate.v1"]\npath = "negate.onnx"\n\n{p.to_toml()}')

    daemon = start("--config", config)
    assert "negate_v1_3" in succeeded(daemon.run("check", config))
    with pillion.connect(daemon.socket) as client:
        assert client.model("thrice.v1").infer([[1, 2]])[made].tolist() == [[-1, -2]]


def test_the_daemon_names_the_step_that_does_not_fit(client, double):
    p = pillion.Pipeline("wrong")
    p.outputs(y=double(x=p.input("x", "int64", (-1, 2)), step="misfit")["y"])
    with pytest.raises(pillion.InvalidRequest, match="misfit"):
        client.load(p)


def test_mistakes_are_refused_where_they_are_made(client, double):
    p, foreign = pillion.Pipeline("p"), pillion.Pipeline("other").input("x")
    x = p.input("x")
    step = double(x=x)
    cases = [
        ("from another pipeline", lambda: p.model("double")(x=foreign)),
        ("from another pipeline", lambda: double(x=x, when=foreign)),
        ("from another pipeline", lambda: p.outputs(y=foreign)),
        ("`when=` or `unless=`", lambda: 1 if x else 2),
        ("`when=` or `unless=`", lambda: x == 1),
        ("no value until", lambda: double.infer(x)),
        ("use its `infer`", lambda: double(x=np.ones((1, 2)))),
        ("expected a placeholder, got int", lambda: double(x=x, when=1)),
        ("pick an output", lambda: double(x=step)),
        (r"no output 'z'; it has \['y'\]", lambda: step["z"]),
        ("by name", lambda: p.model("double")(x)),
        ("given twice", lambda: double({"x": x}, x=x)),
        ("cannot have a dot", lambda: double(x=x, step="a.b")),
        ("called 'double' already", lambda: double(x=x, step="double")),
        ("an input 'x' already", lambda: p.input("x")),
        ("reads like a step", lambda: p.input("double.y")),
        ("a type such as", lambda: p.input("z", "float33")),
        ("at least one tensor", p.collect),
        ("no outputs", lambda: client.load(p)),
        ("name of a pipeline", lambda: pillion.Pipeline("")),
    ]
    for words, mistake in cases:
        with pytest.raises(pillion.InvalidRequest, match=words):
            mistake()
    p.outputs(y=step["y"])
    assert list(tomllib.loads(p.to_toml())["pipelines"]["p"]["steps"]) == ["double"]
