"""The CPU image, and the one that carries the client."""

import json
import os
import shutil
import subprocess

import containers
import numpy as np
import pytest
from containers import CONFINED, FIXTURES, PATIENCE, ROOT, docker, eventually, inspect, started
from main_job import assert_two_share_a_model, compile_onnxruntime_program

INFER = "pillion", "infer", "double", "/models/x.npy", "--output=/models/y.npy"


def test_it_is_tagged_with_its_version(image):
    _, version = docker("run", "--rm", image, "--version").stdout.split()
    assert {inspect(f"pillion-test:{tag}", "{{.Id}}") for tag in (version, "latest")} == {image}


def test_it_is_under_200_mb(image):
    assert int(inspect(image, "{{.Size}}")) < 200_000_000


def test_it_serves_when_confined_and_drains_as_process_1(image, models):
    (models / "pillion.toml").write_text(
        'socket_mode = "666"\nmodels.double = { max_batch = 2, max_wait = "60s" }'
    )
    command = "serve", "/models", "--config=/models/pillion.toml"
    with started(*CONFINED, f"--volume={models}:/models", image, *command) as daemon:
        eventually(lambda: inspect(daemon, "{{.State.Health.Status}}") == "healthy")
        first = docker("exec", daemon, "cat", "/proc/1/status").stdout
        assert "Name:\tpillion" in first and "Uid:\t65532" in first

        def waiting():
            status = json.loads(docker("exec", daemon, "pillion", "status", "--json").stdout)
            return sum(client["in_flight"] for client in status["clients"])

        client = ["run", "--rm", *CONFINED, f"--volumes-from={daemon}", "--user=1001", image]
        with subprocess.Popen(["docker", *client, *INFER[1:]]) as call:
            eventually(waiting)
            docker("stop", "--time=60", daemon)
            assert call.wait(PATIENCE) == 0
        assert inspect(daemon, "{{.State.ExitCode}}") == "0"
    assert np.load(models / "y.npy").tolist() == [[2, 4, 6]]


def test_it_serves_a_trained_model_and_keeps_its_cache_in_a_volume(image, models):
    shutil.copy(FIXTURES / "minilm.onnx", models)
    with started(*CONFINED, f"--volume={models}:/models:ro", image, "serve", "/models") as daemon:
        containers.wait_until_ready(daemon)
        bench = "pillion", "bench", "minilm", "--shape=1,8", "--duration=0.2s", "--json"
        assert json.loads(docker("exec", daemon, *bench).stdout)["requests"] > 0
        docker("exec", daemon, "sh", "-c", 'touch "$PILLION_CACHE_DIR/entry"')


def test_a_run_beyond_the_containers_memory_is_refused_and_kills_nobody(image, models):
    shutil.copy(FIXTURES / "hungry.onnx", models)
    volume, limits = f"--volume={models}:/models", ("--memory=512m", "--memory-swap=512m")
    with started(*CONFINED, *limits, volume, image, "serve", "/models") as daemon:
        containers.wait_until_ready(daemon)

        def infer(floats):
            np.save(models / "n.npy", np.array([floats]))
            return docker(
                "exec", daemon, "pillion", "infer", "hungry", "/models/n.npy", check=False
            )

        assert "the daemon's container has" in infer(2**28).stderr
        assert infer(2**20).returncode == 0
        status = json.loads(docker("exec", daemon, "pillion", "status", "--json").stdout)
        assert status["restarts"] == 0


def test_root_in_another_container_is_no_operator_whoever_owns_the_configuration(image, models):
    config = shutil.copy(ROOT / "deploy/pillion.toml", models)
    os.chown(config, 1000, 1000)
    volumes = f"--volume={models}:/models:ro", f"--volume={config}:/etc/pillion/pillion.toml:ro"
    with started(*CONFINED, *volumes, image, "serve", "/models") as daemon:
        containers.wait_until_ready(daemon)
        other = "run", "--rm", *CONFINED, f"--volumes-from={daemon}", "--user=0", image
        assert "may not unload" in docker(*other, "unload", "double", check=False).stderr
        docker("exec", daemon, "pillion", "unload", "double")


@pytest.mark.parametrize("pillion", ["pillion", "/client/bin/pillion"])
def test_two_unchanged_programs_share_a_model(image, models, tmp_path, pillion):
    compile_onnxruntime_program(models / "program")
    volumes = f"--volume={models}:/models:ro", f"--volume={tmp_path}/client:/client"
    if pillion != "pillion":
        docker("run", "--rm", *volumes, containers.build("client"))
        assert (tmp_path / "client/python/pillion/__init__.py").exists()
    with started(*CONFINED, *volumes, image) as daemon:
        containers.wait_until_ready(daemon)
        command = ["docker", "exec", "--interactive", daemon, pillion]
        program = [*command, "run", "/models/program", "/models/double.onnx"]
        assert_two_share_a_model(program, command)
