"""The real kserve client, against both servers."""

from clients import run_user


def test_kserve(server):
    run_user("kserve", server.http, server.grpc)
