import pillion
import pytest


@pytest.fixture
def client():
    with pillion.connect() as client:
        yield client


@pytest.fixture
def model(client):
    return client.model("double")


@pytest.fixture
def identity(client):
    return client.load("builtin:identity")
