"""deploy/compose, in both of its arrangements."""

import contextlib
import json
import re

import containers
import pytest
from containers import ROOT, docker, eventually, inspect

APPS = "c-app", "python-app"
ARRANGEMENTS = {"socket only": [], "shared /dev/shm": ["compose.shm.yaml"]}


class Project:
    def __init__(self, files, **variables):
        self.flags = [f"--file={ROOT}/deploy/compose/{it}" for it in ("compose.yaml", *files)]
        self.variables = containers.build_arguments() | {"COMPOSE_BAKE": "false"} | variables

    def __call__(self, *arguments, **options):
        command = "compose", "--project-name=pillion-test", *self.flags, *arguments
        return docker(*command, variables=self.variables, **options).stdout

    def container(self, service):
        return self("ps", "--all", "--quiet", service).strip()

    def answered(self, app):
        """The last count that it has printed."""
        container = self.container(app)
        log = containers.logs(container)
        assert inspect(container, "{{.State.Running}}") == "true", log
        return max(map(int, re.findall(r"^(\d+) frames", log, re.M)), default=0)

    def wait_for_answers(self):
        """For two lines, as one may tell of earlier answers."""
        for _ in range(2):
            for app, before in [(app, self.answered(app)) for app in APPS]:
                eventually(lambda app=app, before=before: self.answered(app) > before)

    def status(self):
        return json.loads(self("exec", "-T", "pillion", "pillion", "status", "--json"))

    def python(self, script):
        """Runs it beside the Python application."""
        return self("exec", "-T", "python-app", "python3", "-c", script)


@pytest.fixture(scope="module", autouse=True)
def _images(has_docker):
    Project([])("build", timeout=containers.BUILD_PATIENCE)


@contextlib.contextmanager
def up(files=(), **variables):
    project = Project(files, **variables)
    try:
        project("up", "--detach")
        yield project
    finally:
        print(project("logs"))
        project("down", "--volumes", "--timeout=1")


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_the_applications_carry_on_when_the_daemons_container_restarts(arrangement):
    with up(ARRANGEMENTS[arrangement]) as project:
        project.wait_for_answers()
        regions = project("exec", "-T", "pillion", "ls", "/dev/shm").split()
        assert regions == (list(APPS) if ARRANGEMENTS[arrangement] else [])
        project("restart", "pillion")
        project.wait_for_answers()
        project("kill", "pillion")
        project("start", "pillion")
        project.wait_for_answers()
        users = {client["name"]: client["uid"] for client in project.status()["clients"]}
        assert (users["c-app"], users["python-app"]) == (1001, 1002)


def test_256_mib_pass_with_nothing_shared_and_a_quota_gives_an_error():
    with up(FRAME_MIB="256") as project:
        project.wait_for_answers()
        assert f"frames of {256 << 20} bytes" in project("logs", "c-app")
        probe = "readlink /proc/self/ns/ipc /proc/self/ns/pid /proc/self/ns/net; df -k /dev/shm"
        seen = [project("exec", "-T", it, "sh", "-c", probe).split() for it in ("pillion", *APPS)]
        assert len({namespace for words in seen for namespace in words[:3]}) == 9
        assert all("65536" in words for words in seen)

        refusal = project.python(
            """
import pillion
client = pillion.connect()
try:
    client.model("echo").infer({"input": client.empty((1, 5 << 30), "uint8")})
except pillion.Overloaded as error:
    print(error)
"""
        )
        assert "quotas.container.mapped_bytes" in refusal
        project.wait_for_answers()


def test_a_full_dev_shm_gives_errors():
    with up(["compose.shm.yaml"], SHM_SIZE="16m") as project:
        project.wait_for_answers()
        # No page of this region is reserved, so it is the daemon that meets the end.
        refusal = project.python(
            """
from multiprocessing.shared_memory import SharedMemory
import os, pillion
client, region = pillion.connect(), SharedMemory("sparse", create=True, size=64 << 20)
frame, answer = client.empty((1, region.size), "uint8"), client.register(region)[None]
try:
    client.model("echo").infer({"input": frame}, out={"output": answer})
except pillion.Error as error:
    print(error, flush=True)
os._exit(0)
"""
        )
        assert "/dev/shm is full" in refusal
        for app in APPS:
            flags = "--rm", "--no-deps", "--env=FRAME_MIB=64", f"--env=REGION_NAME=large-{app}"
            command = "compose", "--project-name=pillion-test", *project.flags, "run", *flags, app
            ended = docker(*command, variables=project.variables, check=False)
            assert ended.returncode == 1 and "No space left" in ended.stdout + ended.stderr
        project.wait_for_answers()
        assert project.status()["restarts"] == 0


def test_the_rocm_variant_gives_the_gpus_to_the_daemon_alone():
    project = Project(["compose.rocm.yaml"], VIDEO_GID="44", RENDER_GID="109")
    services = json.loads(project("config", "--format=json"))["services"]
    daemon = services.pop("pillion")
    assert [device["source"] for device in daemon["devices"]] == ["/dev/kfd", "/dev/dri"]
    assert (daemon["build"]["target"], daemon["group_add"]) == ("rocm", ["44", "109"])
    assert not any("devices" in app for app in services.values())
