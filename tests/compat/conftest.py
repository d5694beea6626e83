"""Each test that takes `server` runs against Triton and pillion, which serve one repository."""

import pytest
import repositories
import servers

pytest.register_assert_rewrite("clients")
from clients import LIBRARIES, Client  # noqa: E402


@pytest.fixture(scope="session", params=["triton", "pillion"])
def server(request, tmp_path_factory):
    repository = repositories.copy("triton/shared", tmp_path_factory.mktemp(request.param))
    if request.param == "triton":
        flags = "--model-control-mode=explicit", "--load-model=*", "--disable-auto-complete-config"
        started = servers.triton(repository, *flags)
    else:
        # Current Triton needs such a flag too.
        started = servers.pillion(repository, "--allow-client-shm")
    with started as server:
        yield server
        if request.session.testsfailed:
            print(server.log.read_text())


@pytest.fixture(params=LIBRARIES)
def protocol(request):
    return request.param


@pytest.fixture
def client(server, protocol):
    with Client(server, protocol) as client:
        yield client


@pytest.fixture
def http(server):
    with Client(server, "http") as client:
        yield client


@pytest.fixture
def grpc(server):
    with Client(server, "grpc") as client:
        yield client
