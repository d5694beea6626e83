"""deploy/recipes, as far as it goes without Frigate's and Immich's images."""

import json
import tomllib
from pathlib import PurePath

import pytest
import yaml
from containers import PILLION, ROOT, docker, run

RECIPES = ROOT / "deploy/recipes"
VARIABLES = {
    "FRIGATE_IMAGE": "frigate",
    "FRIGATE_CONFIG": "/config",
    "FRIGATE_MEDIA": "/media",
    "IMMICH_ML_IMAGE": "immich",
    "VIDEO_GID": "44",
    "RENDER_GID": "109",
}


@pytest.fixture(scope="module")
def services(has_docker):
    files = ["compose.yaml", *(f"compose.{it}.yaml" for it in ("frigate", "immich", "rocm"))]
    flags = [f"--file={RECIPES / file}" for file in files]
    merged = docker("compose", *flags, "config", "--format=json", variables=VARIABLES).stdout
    return json.loads(merged)["services"]


def volume_of(service, path):
    """The volume that holds this path, and the path in it."""
    (mount,) = [it for it in service["volumes"] if PurePath(path).is_relative_to(it["target"])]
    return mount["source"], PurePath(path).relative_to(mount["target"])


def test_only_the_daemon_has_the_gpus_and_no_image_of_theirs_is_built(services):
    assert [name for name, service in services.items() if "devices" in service] == ["pillion"]
    assert {name for name, it in services.items() if "build" in it} == {"pillion", "client"}


def test_frigate_looks_where_the_daemon_listens(services):
    assert "is valid" in run(PILLION, "check", RECIPES / "pillion.toml").stdout
    address = tomllib.loads((RECIPES / "pillion.toml").read_text())["frigate"]["address"]
    socket = volume_of(services["pillion"], address.removeprefix("ipc://"))
    detectors = yaml.safe_load((RECIPES / "frigate.yml").read_text())["detectors"].values()
    endpoints = [detector["endpoint"].removeprefix("ipc://") for detector in detectors]
    assert {volume_of(services["frigate"], endpoint) for endpoint in endpoints} == {socket}


def test_immich_has_the_client_and_shares_its_models_and_the_socket(services):
    immich, daemon = services["immich-machine-learning"], services["pillion"]
    program, package = immich["command"][0], immich["environment"]["PYTHONPATH"].split(":")[-1]
    assert volume_of(immich, program) == volume_of(services["client"], "/client/bin/pillion")
    assert volume_of(immich, package) == volume_of(services["client"], "/client/python")
    for path in immich["environment"]["PILLION_SOCKET"], "/cache/model.onnx":
        assert volume_of(immich, path) == volume_of(daemon, path)
