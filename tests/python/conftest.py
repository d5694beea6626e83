import pillion
import pytest
from harness import FIXTURES, Daemon


def pytest_addoption(parser):
    parser.addoption("--all-operators", action="store_true", help="run every ONNX operator case")
    parser.addoption("--each-crate", action="store_true", help="check each packaged crate alone")


@pytest.fixture
def start(tmp_path):
    """Starts daemons, which end with the test."""
    daemons = []

    def start_daemon(*arguments, **options):
        daemons.append(Daemon(tmp_path, *arguments, **options))
        return daemons[-1].wait_until_listening()

    yield start_daemon
    for daemon in daemons:
        daemon.stop()


@pytest.fixture
def daemon(start):
    return start()


@pytest.fixture
def client(daemon):
    with pillion.connect(daemon.socket) as client:
        yield client


@pytest.fixture
def double(client):
    return client.load(FIXTURES / "double.onnx", name="double")


@pytest.fixture
def identity(client):
    return client.load("builtin:identity")
