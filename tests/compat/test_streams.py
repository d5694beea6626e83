"""Streaming gRPC, with ordinary and decoupled models."""

import asyncio

import pytest
import tritonclient.grpc.aio
from clients import PATIENCE, assert_same, floats, header, ints, strings
from tritonclient.utils import InferenceServerException


def send(grpc, model, array, **options):
    grpc.async_stream_infer(model, grpc.inputs(IN=array), **options)


def part(result):
    """Its request's id, its numbers if it has any, and whether it is the last."""
    numbers, fields = result.as_numpy("OUT"), header(result)
    final = fields["parameters"]["triton_final_response"]["bool_param"]
    return fields["id"], None if numbers is None else numbers.tolist(), final


@pytest.mark.parametrize("flag", [False, True])
def test_an_ordinary_model_answers_once_and_in_order(grpc, flag):
    with grpc.stream() as answers:
        for n in range(20):
            send(grpc, "latest", ints(n), request_id=str(n), enable_empty_final_response=flag)
    assert [part(answers.result()) for _ in range(20)] == [
        (str(n), [n + 10], True) for n in range(20)
    ]
    assert answers.queue.empty()


@pytest.mark.parametrize("flag", [False, True])
@pytest.mark.parametrize("count", [0, 40])
def test_decoupled(grpc, count, flag):
    with grpc.stream() as answers:
        send(grpc, "count", ints(count), request_id="a", enable_empty_final_response=flag)
    expected = [("a", [n], False) for n in range(count)] + [("a", None, True)] * flag
    assert [part(answers.result()) for _ in expected] == expected
    assert answers.queue.empty()


def test_decoupled_requests_share_a_stream(grpc):
    with grpc.stream() as answers:
        for name in "ab":
            send(grpc, "count", ints(2), request_id=name, enable_empty_final_response=True)
        parts = [part(answers.result()) for _ in range(6)]
    for name in "ab":
        own = [rest for owner, *rest in parts if owner == name]
        assert own == [[[0], False], [[1], False], [None, True]]


def test_a_decoupled_model_fails_after_some_parts(grpc):
    with grpc.stream() as answers:
        send(grpc, "count", ints(-2))
        assert [part(answers.result())[1] for _ in range(2)] == [[0], [1]]
        with pytest.raises(InferenceServerException, match="asked to fail"):
            answers.result()


@pytest.mark.parametrize(
    "model, array", [("unknown", ints(1)), ("latest", floats(1)), ("fails", strings("error"))]
)
def test_a_stream_outlives_an_error(grpc, model, array):
    with grpc.stream() as answers:
        send(grpc, model, array)
        with pytest.raises(InferenceServerException) as caught:
            answers.result()
        # A status would be the end of the whole stream.
        assert caught.value.status() is None
        send(grpc, "latest", ints(1))
        assert_same(answers.result().as_numpy("OUT"), ints(11))


def test_aio(server, grpc):
    async def requests():
        yield {"model_name": "count", "inputs": grpc.inputs(IN=ints(3))}

    async def run():
        async with tritonclient.grpc.aio.InferenceServerClient(server.grpc) as aio:
            answers = aio.stream_infer(requests(), stream_timeout=PATIENCE)
            return [error or part(result)[1] async for result, error in answers]

    assert asyncio.run(run()) == [[0], [1], [2]]
