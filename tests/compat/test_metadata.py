"""Health, metadata, configs, statistics and the repository."""

import json

import pytest
from clients import assert_same, eventually, fetch, floats, ints
from differences import INVALID, LOAD_OF_UNKNOWN_MODEL, NOT_FOUND

ROWS = floats([1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 11, 12])


def test_health(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("add_sub") and client.is_model_ready("specific", "1")
    assert not client.is_model_ready("unknown") and not client.is_model_ready("specific", "2")


@pytest.mark.parametrize(
    "path, status",
    [
        ("/v2/health/live", 200),
        ("/v2/models/unknown/ready", 400),
        ("/v2/models/echo/infer", 405),
        ("/v2/repository/index", 405),
        ("/v2/cudasharedmemory/status", 200),
        ("/v2/unknown", 404),
    ],
)
def test_status_of_a_get(server, path, status):
    assert fetch(server, path)[0] == status


def test_server_metadata(server, client):
    metadata = client.get_server_metadata()
    assert metadata["name"] == server.name and metadata["version"]
    assert set(metadata["extensions"]) >= {
        *("binary_tensor_data", "classification", "model_configuration", "model_repository"),
        *("schedule_policy", "statistics", "system_shared_memory"),
    }


@pytest.mark.parametrize(
    "model, platform, inputs, outputs",
    [
        ("text", "python", [("IN", "BYTES", -1)], [("OUT", "BYTES", -1)]),
        (
            "reshape",
            "python",
            [("IN", "FP32", -1, 6)],
            [("COLUMNS", "FP32", -1, 3, 1), ("TOTAL", "FP32", -1, 1)],
        ),
        (
            "twice",
            "ensemble",
            [("X", "FP32", -1, 4), ("Y", "FP32", -1, 4)],
            [("TWICE_X", "FP32", -1, 4), ("TWICE_Y", "FP32", -1, 4)],
        ),
    ],
)
def test_model_metadata(client, model, platform, inputs, outputs):
    found = client.get_model_metadata(model)
    assert (found["name"], found["versions"], found["platform"]) == (model, ["1"], platform)
    for side, expected in ("inputs", inputs), ("outputs", outputs):
        assert [(t["name"], t["datatype"], *map(int, t["shape"])) for t in found[side]] == expected


@pytest.mark.parametrize(
    "model, version, listed",
    [("latest", "", ["10"]), ("specific", "", ["1", "3"]), ("specific", "1", ["1"])],
)
def test_metadata_lists_the_served_versions(client, model, version, listed):
    assert client.get_model_metadata(model, version)["versions"] == listed


@pytest.mark.parametrize("model, version", [("unknown", ""), ("specific", "2")])
def test_what_is_not_served_has_no_description(client, model, version):
    with client.refused(NOT_FOUND):
        client.get_model_metadata(model, version)
    with client.refused(NOT_FOUND):
        client.get_model_config(model, version)
    with client.refused(INVALID):
        client.get_inference_statistics(model, version)


def test_config(client):
    wide = int if client.protocol == "http" else str
    config = client.config("add_sub")
    assert (config["name"], config["backend"], config["max_batch_size"]) == ("add_sub", "python", 4)
    expected = {"name": "A", "data_type": "TYPE_FP32", "dims": [wide(4)], "optional": False}
    assert config["input"][0].items() >= expected.items()
    assert [output["name"] for output in config["output"]] == ["SUM", "DIFFERENCE"]
    assert config["dynamic_batching"]["max_queue_delay_microseconds"] == wide(100)
    assert config["parameters"] == {"metadata": {"string_value": "{'stride': 32}"}}
    assert not {"sequence_batching", "ensemble_scheduling", "response_cache"} & set(config)

    config = client.config("count")
    assert (config["name"], config["max_batch_size"]) == ("count", 0)
    assert config["model_transaction_policy"] == {"decoupled": True}
    assert config["version_policy"] == {"latest": {"num_versions": 1}}

    step = client.config("twice")["ensemble_scheduling"]["step"][0]
    assert (step["model_name"], step["model_version"]) == ("add_sub", wide(-1))
    assert step["input_map"] == {"A": "X", "B": "Y"}


def test_statistics_count_rows_batches_and_requests(client):
    before = client.counts("scores")
    client.infer("scores", {"IN": ROWS})
    client.infer("scores", {"IN": ROWS[:1]})
    # Triton counts after it has answered.
    eventually(lambda: list(client.counts("scores") - before) == [4, 2, 2])

    (stats,) = client.get_inference_statistics("scores", "1")["model_stats"]
    assert (stats["name"], stats["version"]) == ("scores", "1")
    assert int(stats["last_inference"]) > 0
    times = stats["inference_stats"]
    for stage in "queue", "compute_input", "compute_infer", "compute_output":
        assert times[stage]["count"] == times["success"]["count"]
    assert int(times["success"]["ns"]) > 0 and int(times["compute_infer"]["ns"]) > 0
    for outcome in "fail", "cache_hit", "cache_miss":
        assert (int(times[outcome]["count"]), int(times[outcome]["ns"])) == (0, 0)
    assert {int(batch["batch_size"]) for batch in stats["batch_stats"]} >= {1, 3}


def test_statistics_of_all_models(client):
    listed = {(s["name"], s["version"]) for s in client.get_inference_statistics()["model_stats"]}
    assert listed >= {("twice", "1"), ("specific", "1"), ("specific", "3"), ("latest", "10")}


def test_index(client):
    index = [(model["name"], model["version"], model["state"]) for model in client.index()]
    assert [entry for entry in index if entry[0] in ("latest", "specific", "twice")] == [
        ("latest", "10", "READY"),
        ("specific", "1", "READY"),
        ("specific", "3", "READY"),
        ("twice", "1", "READY"),
    ]


def test_unload_and_load(server, client):
    def states():
        return [model["state"] for model in client.index() if model["name"] == "spare"]

    client.unload_model("spare")
    eventually(lambda: states() == ["UNAVAILABLE"])
    client.unload_model("spare")
    assert client.is_server_ready() and not client.is_model_ready("spare")
    with client.refused(NOT_FOUND):
        client.infer("spare", {"IN": ints(1)})
    ready = json.loads(fetch(server, "/v2/repository/index", {"ready": True})[2])
    assert {model["name"] for model in ready} & {"spare", "echo"} == {"echo"}

    for _ in range(2):
        client.load_model("spare")
        assert states() == ["READY"]
        assert_same(client.infer("spare", {"IN": ints(1)}).as_numpy("OUT"), ints(2))


def test_load_and_unload_of_an_unknown_model(server, client):
    with client.refused(LOAD_OF_UNKNOWN_MODEL[server.name]):
        client.load_model("unknown")
    client.unload_model("unknown")
