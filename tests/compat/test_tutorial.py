"""The case from Triton's tutorial on backends."""

import repositories
import servers
from clients import Client, assert_same, ints


def test_tutorial(tmp_path):
    with (
        servers.pillion(repositories.copy("triton/tutorial", tmp_path), "--slice", "2s") as server,
        Client(server, "http") as http,
        Client(server, "grpc") as grpc,
    ):
        rows = ints([10, 11, 12, 13]), ints([20, 21, 22, 23])
        # Both protocols share the batch, and so its wait of 5 s.
        waits = [c.submit("batching", {"IN0": row}) for c in (grpc, http) for row in rows]
        for wait, row in zip(waits, rows * 2, strict=True):
            assert_same(wait().as_numpy("OUT0"), row)
        for client in http, grpc:
            assert list(client.counts("batching")) == [4, 1, 4]
            result = client.infer("nonbatching", {"IN0": ints(1, 2, 3, 4)})
            assert_same(result.as_numpy("OUT0"), ints(1, 2, 3, 4))
