"""`sequence_batching` for a model.py, on Triton and on pillion."""

import contextlib
import itertools
import json
import os
import signal

import pytest
import repositories
import servers
from clients import Client, eventually, fetch, ints
from differences import INVALID, NOT_FOUND, UNAVAILABLE

MODEL = servers.ROOT / "tests/fixtures/triton/sequences/model.py"
TENSORS = """
    input { name: "IN" data_type: TYPE_INT32 dims: [ 1 ] }
    output { name: "SUM" data_type: TYPE_INT32 dims: [ 1 ] }
    output { name: "SEEN" data_type: TYPE_STRING dims: [ 1 ] }
"""
FLAGS = """
    control_input [
        { name: "START" control { kind: CONTROL_SEQUENCE_START int32_false_true: [ -5, 5 ] } },
        { name: "END" control { kind: CONTROL_SEQUENCE_END fp32_false_true: [ 0.5, 2 ] } },
        { name: "READY" control { kind: CONTROL_SEQUENCE_READY bool_false_true: [ false, true ] } }
    ]
"""
ID = 'control_input { name: "ID" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_%s } }'
PATIENT = "max_sequence_idle_microseconds: 600000000"
PAIRS = "preferred_batch_size: 2 max_queue_delay_microseconds: 50000000"


def config(rows, sequences, more=""):
    return f"max_batch_size: {rows} {more} sequence_batching {{ {sequences} }}"


CONFIGS = {
    "direct": config(3, f"{PATIENT} {FLAGS} {ID % 'UINT64'}"),
    "oldest": config(2, f"{PATIENT} {FLAGS} oldest {{ max_candidate_sequences: 4 }}"),
    "named": config(0, f"{PATIENT} {ID % 'STRING'}"),
    "spread": config(0, PATIENT, "instance_group { count: 2 }"),
    "paired": config(2, f"{PATIENT} oldest {{ max_candidate_sequences: 2 {PAIRS} }}"),
    "forgetful": config(0, "max_sequence_idle_microseconds: 50000"),
    "decoupled": config(2, f"{PATIENT} {FLAGS}", "model_transaction_policy { decoupled: true }"),
    "stateless": "max_batch_size: 1",
}
CHAIN = """
    platform: "ensemble" max_batch_size: 1
    ensemble_scheduling { step [
        { model_name: "stateless" model_version: -1
          input_map { key: "IN" value: "IN" } output_map { key: "SUM" value: "between" } },
        { model_name: "spread" model_version: -1 input_map { key: "IN" value: "between" }
          output_map { key: "SUM" value: "SUM" } output_map { key: "SEEN" value: "SEEN" } }
    ] }
"""
FORWARDS = """
import json
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        return [pb_utils.InferenceResponse(self.call(it).output_tensors()) for it in requests]

    def call(self, request):
        return pb_utils.InferenceRequest(
            model_name="direct",
            inputs=request.inputs(),
            requested_output_names=["SUM", "SEEN"],
            correlation_id=request.correlation_id(),
            flags=request.flags(),
            parameters=json.loads(request.parameters()),
        ).exec()
"""
FILES = {
    "forwards/config.pbtxt": f'backend: "python" max_batch_size: 1 {TENSORS}',
    "forwards/1/model.py": FORWARDS,
    **{f"{name}/config.pbtxt": f'backend: "python" {TENSORS} {it}' for name, it in CONFIGS.items()},
    **{f"{name}/1/model.py": MODEL for name in CONFIGS},
    "chain/config.pbtxt": TENSORS + CHAIN,
    "chain/1/.keep": "",
}
IDS = itertools.count(1)


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    repository = repositories.make(tmp_path_factory.mktemp("sequences"), FILES)
    with (
        servers.triton(repository, "--disable-auto-complete-config") as triton,
        servers.pillion(repository) as pillion,
    ):
        pillion.wait_until(lambda: status(pillion, "spread")["instances"] == 2)
        yield {"triton": triton, "pillion": pillion}


@pytest.fixture(params=["triton", "pillion"])
def server(request, both):
    return both[request.param]


@pytest.fixture
def ours(both):
    with Client(both["pillion"], "grpc") as client:
        yield client


def status(server, model):
    models = json.loads(server.run("status", "--json").stdout)["models"]
    return next(it for it in models if it["name"] == model)


class Sequence:
    """Its first request starts it."""

    def __init__(self, client, model, its_id=None):
        self.client, self.model, self.is_new = client, model, True
        self.id = next(IDS) if its_id is None else its_id

    def arguments(self, number, end=False, start=False, timeout=None, **parameters):
        has_rows = "max_batch_size: 0" not in CONFIGS.get(self.model, "")
        inputs = self.client.inputs(IN=ints([number] if has_rows else number))
        marks = {"sequence_start": start or self.is_new, "sequence_end": end}
        self.is_new = False
        more = {"parameters": parameters, "timeout": timeout}
        return {"inputs": inputs, "sequence_id": self.id, **marks, **more}

    def submit(self, number, **options):
        wait = self.client.submit(self.model, **self.arguments(number, **options))
        return lambda: read(wait())

    def add(self, number, **options):
        return read(self.client.infer(self.model, **self.arguments(number, **options)))

    def stream(self, number, **options):
        self.client.real.async_stream_infer(self.model, **self.arguments(number, **options))


def read(result):
    return {"sum": result.as_numpy("SUM").item(), **json.loads(result.as_numpy("SEEN").item())}


@contextlib.contextmanager
def sequences(client, model, count):
    """They have each been sent a 0, and are ended afterwards."""
    opened = [Sequence(client, model) for _ in range(count)]
    for sequence in opened:
        sequence.first = sequence.add(0)
    yield opened
    for sequence in opened:
        sequence.add(0, end=True)


def test_a_request_gets_its_marks_as_controls_and_flags(client):
    sequence = Sequence(client, "direct", 2**40 + next(IDS))
    seen = [sequence.add(1, colour="red"), sequence.add(2), sequence.add(3, end=True)]
    seen.append(sequence.add(7, start=True, end=True))
    assert [(it["sum"], it["flags"]) for it in seen] == [(1, 1), (3, 0), (6, 2), (7, 3)]
    assert [it["parameters"] for it in seen[:2]] == [{"colour": "red"}, {}]
    for it, start, end in zip(seen, [5, -5, -5, 5], [0.5, 0.5, 2, 2], strict=True):
        assert it["id"] == sequence.id
        assert it["controls"] == {
            "START": ["int32", [1, 1], start],
            "END": ["float32", [1, 1], end],
            "READY": ["bool", [1, 1], True],
            "ID": ["uint64", [1, 1], sequence.id],
        }


def test_an_id_may_be_a_string(client):
    sequence = Sequence(client, "oldest", "zoë")
    sequence.add(4)
    last = sequence.add(5, end=True)
    assert (last["id"], last["sum"]) == ("zoë", 9)


def test_a_model_without_sequences_is_told_the_marks_too(client):
    seen = Sequence(client, "stateless", "any").add(1, end=True)
    assert (seen["id"], seen["flags"], seen["parameters"]) == ("any", 3, {})


def test_requests_that_fit_no_sequence_are_refused(client):
    with client.refused(INVALID, "must specify a non-zero or non-empty correlation ID"):
        client.infer("oldest", {"IN": ints([1])})
    with client.refused(INVALID, "must specify batch-size 1"):
        client.infer("oldest", {"IN": ints([1], [2])}, sequence_id=next(IDS), sequence_start=True)
    with client.refused(INVALID, "START"):
        client.infer("oldest", {"IN": ints([1]), "START": ints([1])}, sequence_id=next(IDS))
    sequence = Sequence(client, "oldest")
    sequence.add(1, end=True)
    with client.refused(INVALID, "must specify the START flag on the first request"):
        sequence.add(1)


def test_direct_keeps_each_sequence_in_its_slot(client):
    with sequences(client, "direct", 3) as opened:
        for turn, sequence in itertools.product((1, 2), opened):
            seen = sequence.add(sequence.id)
            assert (seen["sum"], seen["ready"]) == (turn * sequence.id, sequence.first["ready"])
        slots = sorted((it.first["ready"] for it in opened), key=len)
        assert slots == [[True], [False, True], [False, False, True]]


@pytest.mark.parametrize("model, slots", [("direct", 3), ("oldest", 4), ("spread", 2)])
def test_a_further_sequence_waits_for_a_slot(grpc, model, slots):
    with sequences(grpc, model, slots - 1):
        last = Sequence(grpc, model)
        last.add(10)
        with grpc.refused(UNAVAILABLE):
            Sequence(grpc, model).add(1, timeout=20_000)
        waiting = Sequence(grpc, model)
        first = waiting.submit(1)
        assert last.add(10, end=True)["sum"] == 20
        assert (first()["sum"], waiting.add(2, end=True)["sum"]) == (1, 3)


def test_a_sequence_stays_with_one_instance(client):
    with sequences(client, "spread", 2) as opened:
        assert len({it.first["pid"] for it in opened}) == 2
        for turn in range(1, 6):
            for sequence in opened[:: (-1) ** turn]:
                seen = sequence.add(1)
                assert (seen["sum"], seen["pid"]) == (turn, sequence.first["pid"])


@pytest.mark.parametrize("model", ["direct", "oldest", "spread", "decoupled"])
def test_a_stream_carries_many_sequences_at_once_and_each_in_order(grpc, model):
    opened, steps = [Sequence(grpc, model) for _ in range(7)], range(1, 6)
    with grpc.stream() as answers:
        for step, sequence in itertools.product(steps, opened):
            sequence.stream(step, end=step == steps[-1])
        seen = [read(answers.result()) for _ in range(len(steps) * len(opened))]
    for sequence in opened:
        assert [it["sum"] for it in seen if it["id"] == sequence.id] == [1, 3, 6, 10, 15]


def test_a_second_start_begins_anew_after_what_came_before(grpc):
    sequence = Sequence(grpc, "oldest")
    with grpc.stream() as answers:
        for number, start in (1, True), (2, False), (10, True), (20, False):
            sequence.stream(number, start=start, end=number == 20)
        assert [read(answers.result())["sum"] for _ in range(4)] == [1, 3, 10, 30]


@pytest.mark.parametrize("manner", ["respond", "raise"])
def test_a_failure_in_a_batch_runs_nothing_twice_and_ends_no_sequence(grpc, manner):
    one, other = Sequence(grpc, "paired"), Sequence(grpc, "paired")
    with grpc.stream() as answers:
        one.stream(1), other.stream(1)
        assert [read(answers.result())["ready"] for _ in range(2)] == 2 * [[True, True]]
        one.stream(1), other.stream(1, fail=manner)
        with contextlib.suppress(Exception):
            assert read(answers.result())["sum"] == 2
        with pytest.raises(Exception, match="it was told to"):
            answers.result()
        one.stream(1, end=True), other.stream(1, end=True)
        assert [read(answers.result())["sum"] for _ in range(2)] == [3, 3]


def test_an_idle_sequence_ends_and_frees_its_slot(client):
    idle = Sequence(client, "forgetful")
    idle.add(1)
    # There is one slot, so this is answered only after the limit.
    assert Sequence(client, "forgetful").add(2, end=True)["sum"] == 2
    with client.refused(INVALID, "must specify the START flag"):
        idle.add(1)


def test_an_ensemble_passes_the_marks_to_its_steps(client):
    # Its first step adds up too, by the id alone.
    opened = [Sequence(client, "chain") for _ in range(2)]
    for expected, sequence in itertools.product((1, 3, 6), opened):
        seen = sequence.add(1, end=expected == 6)
        assert (seen["sum"], seen["id"]) == (expected, sequence.id)
    with client.refused(INVALID, "must specify the START flag"):
        opened[0].add(1)


def test_a_model_py_calls_another_with_marks_and_parameters(client):
    sequence = Sequence(client, "forwards")
    seen = [sequence.add(1, colour="red"), sequence.add(2), sequence.add(3, end=True)]
    assert [(it["sum"], it["flags"]) for it in seen] == [(1, 1), (3, 0), (6, 2)]
    assert (seen[0]["id"], seen[0]["parameters"]) == (sequence.id, {"colour": "red"})


@pytest.mark.parametrize("model", ["direct", "oldest", "spread"])
def test_the_config_is_as_tritons(both, model):
    triton, pillion = (
        json.loads(fetch(it, f"/v2/models/{model}/config")[2]) for it in both.values()
    )
    assert pillion["sequence_batching"] == triton["sequence_batching"]
    assert [it["name"] for it in pillion["input"]] == ["IN"]


def test_a_request_that_is_given_up_ends_its_sequence(both, ours, tmp_path):
    sequence, gate = Sequence(ours, "named", "patient"), tmp_path / "gate"
    first = sequence.submit(1, wait_for=str(gate))
    eventually(lambda: status(both["pillion"], "named")["sequences"]["open"] == 1)
    with ours.refused(UNAVAILABLE, "timeout"):
        sequence.add(2, timeout=20_000)
    gate.touch()
    with contextlib.suppress(Exception):
        first()
    with ours.refused(INVALID, "must specify the START flag"):
        sequence.add(3)
    assert sequence.add(4, start=True, end=True)["sum"] == 4


def test_the_end_of_an_instance_loses_only_its_sequences(both, ours):
    lost, kept = Sequence(ours, "spread"), Sequence(ours, "spread")
    pid = lost.add(1)["pid"]
    kept.add(1)
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: "a provider has died" in both["pillion"].log.read_text())
    with ours.refused(NOT_FOUND, "the state of this sequence is lost"):
        lost.add(1)
    # It waits for the new process, as the other one's slot is taken.
    assert Sequence(ours, "spread").add(5, end=True)["pid"] != pid
    assert kept.add(1, end=True)["sum"] == 2


def test_a_control_may_hold_a_string(ours):
    """As in current Triton. This one pads it, and then refuses its own tensor."""
    seen = Sequence(ours, "named", "zoë").add(4, end=True)
    assert seen["controls"] == {"ID": ["object", [1], "zoë"]}


@pytest.mark.parametrize("model, its_id", [("direct", "text"), ("named", 5)])
def test_an_id_must_have_the_type_of_its_control(ours, model, its_id):
    """As in current Triton. This one does not look."""
    with ours.refused(INVALID, "sequence batching control"):
        Sequence(ours, model, its_id).add(1)


def test_a_stop_answers_the_backlog(tmp_path):
    files = {place: it for place, it in FILES.items() if place.startswith("named/")}
    with servers.pillion(repositories.make(tmp_path, files)) as it, Client(it, "grpc") as client:
        Sequence(client, "named", "seated").add(1)
        waiting = Sequence(client, "named", "waiting").submit(1)
        eventually(lambda: status(it, "named")["sequences"]["open"] == 2)
        it.process.terminate()
        with client.refused(UNAVAILABLE, "the daemon is stopping"):
            waiting()


@pytest.mark.parametrize("its_id", ["x" * 129, 1.5, True, [1]])
def test_an_id_is_an_integer_or_a_short_string(both, its_id):
    body = {"inputs": [], "parameters": {"sequence_id": its_id}}
    code, _, reply = fetch(both["pillion"], "/v2/models/oldest/infer", body)
    assert code == 400 and b"sequence_id" in reply
