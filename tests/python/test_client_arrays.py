"""Arrays as people really have them, through the Python client."""

import array
import gc
import mmap
import os
import pickle
import sys
from multiprocessing.shared_memory import SharedMemory

import ml_dtypes
import numpy as np
import pillion
import pytest
from harness import FIXTURES, assert_agree, direct, eventually, save, sentence

DTYPES = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
DTYPES += ["bool", "float16", "float32", "float64"]


class Lent:
    """A tensor of some other library, known only by DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class LentByAnOldLibrary(Lent):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


class Negated(Lent):
    """As PyTorch has it: the sign is a flag, which DLPack does not carry."""

    def __init__(self, array):
        self.array, self.stored = -array, array

    def __dlpack__(self, **options):
        return self.stored.__dlpack__(**options)

    def is_neg(self):
        return True

    def resolve_neg(self):
        return Lent(self.array)


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


def unaligned(x):
    shifted = np.frombuffer(bytearray(x.nbytes + 1), x.dtype, offset=1).reshape(x.shape)
    shifted[...] = x
    return shifted


FORMS = {
    "plain": lambda x: x,
    "sliced": lambda x: x[1:, ::2],
    "reversed": lambda x: x[::-1, ::-1],
    "transposed": lambda x: x.T,
    "fortran": np.asfortranarray,
    "read-only": read_only,
    "big-endian": lambda x: x.astype(">f4"),
    "broadcast": lambda x: np.broadcast_to(x[0], x.shape),
    "unaligned": unaligned,
    "narrower": lambda x: x.astype(np.float16),
    "bytes": lambda x: x.astype(np.uint8),
    "lists": lambda x: x.tolist(),
    "whole numbers": lambda x: x.astype(int).tolist(),
    "rows": list,
    "memoryview": memoryview,
    "no rows": lambda x: x[:0],
    "dlpack": Lent,
    "negated dlpack": Negated,
    "strided dlpack": lambda x: LentByAnOldLibrary(x[:, ::-2]),
    "read-only dlpack": lambda x: Lent(read_only(x)),
}


@pytest.mark.parametrize("columns", [4, 4000], ids=["inline", "large"])
@pytest.mark.parametrize("is_shared", [False, True], ids=["private", "shared"])
def test_every_form_of_an_array_gives_the_right_answer(client, double, columns, is_shared):
    x = (client.empty if is_shared else np.empty)((3, columns), "float32")
    x[...] = np.arange(x.size).reshape(x.shape) % 251
    for name, form in FORMS.items():
        value = form(x)
        expected = 2 * np.asarray(getattr(value, "array", value), np.float32)
        np.testing.assert_array_equal(double.infer({"x": value})["y"], expected, name, strict=True)


def test_random_views_come_back_as_they_are(client, identity):
    random = np.random.default_rng(1)
    for _ in range(200):
        shape, dtype = random.integers(0, 9, random.integers(0, 5)), random.choice(DTYPES)
        x = (client.empty if random.integers(2) else np.empty)(shape, dtype)
        x[...] = random.integers(0, 100, shape)
        x = x[
            (*(slice(random.integers(2), None, random.choice([1, 1, 2, -1])) for _ in shape), ...)
        ]
        x = x.transpose(random.permutation(x.ndim)) if random.integers(2) else x
        np.testing.assert_array_equal(identity.infer(x)["output"], x, strict=True)


@pytest.mark.parametrize(
    ("model", "value", "words"),
    [
        ("double", np.ones((1, 2)), ["input 'x'", "expected float32, got float64", ".astype"]),
        ("double", [np.ones(2)], ["expected float32, got float64"]),
        ("double", np.ones((1, 2), np.int32), ["expected float32, got int32"]),
        ("double", np.ones((1, 2), np.complex64), ["complex64"]),
        ("double", np.ones((1, 2), "datetime64[s]"), ["datetime64"]),
        ("double", Lent(np.ones((1, 2))), ["expected float32, got float64"]),
        ("double", [[1e60]], ["float32", "cannot hold"]),
        ("double", [[2**24 + 1]], ["float32", "cannot hold"]),
        ("double", [[1.0], [1.0, 2.0]], ["lists of equal length"]),
        ("double", [["1"]], ["got text"]),
        ("double", None, ["got object"]),
        ("double", [1.0], ["expected float32 [-1, -1], got float32 [1]"]),
        ("integer_sum", np.ones((1, 2), np.uint64), ["expected int64, got uint64"]),
        ("integer_sum", np.ones((1, 2), np.float32), ["expected int64, got float32"]),
        ("integer_sum", [[1.5, 2]], ["int64", "cannot hold"]),
        ("integer_sum", [[2**63, 2**63]], ["int64", "cannot hold"]),
        ("integer_sum", [[2**70, 1]], ["fit int64"]),
        ("float64", np.array([[2**53 + 1, 0]]), ["expected float64, got int64"]),
        ("float64", [[2**53 + 1, 0]], ["float64", "cannot hold"]),
        ("strings", [1], ["expected str or bytes, got int"]),
        ("strings", ["\ud800"], ["UTF-8"]),
    ],
)
def test_what_would_lose_information_is_refused_by_name(client, model, value, words):
    with pytest.raises(pillion.InvalidRequest) as raised:
        client.load(FIXTURES / f"{model}.onnx").infer(value)
    assert all(word in str(raised.value) for word in words), raised.value


def test_scalars_strings_and_bfloat16(client, identity, tmp_path):
    scale = save(tmp_path / "scale.onnx", "(float[N] x, float k) => (float[N] y) { y = Mul(x, k) }")
    for k in (3, 3.0, np.float32(3), np.array(3, np.float32)):
        assert client.load(scale).infer({"x": array.array("f", [1, 2]), "k": k})["y"].tolist() == [
            3,
            6,
        ]

    strings = client.load(FIXTURES / "strings.onnx")
    assert (
        strings.infer(["é", b"\xff\0", ""])["twice"].tolist() == ["é".encode(), b"\xff\0", b""] * 2
    )
    assert identity.infer(np.array([["a"], ["bc"]]))["output"].tolist() == [[b"a"], [b"bc"]]

    halves = np.array([[1.5, -2], [3, 4]], ml_dtypes.bfloat16)
    for x in (halves, halves.T):
        np.testing.assert_array_equal(identity.infer(x)["output"], x, strict=True)
    for x in (halves, halves.view("V2")):
        assert client.load(FIXTURES / "double.onnx").infer(x)["y"].tolist() == [[3, -4], [6, 8]]
    assert client.empty(2, "bfloat16").dtype == ml_dtypes.bfloat16


def test_shared_arrays_their_slices_and_earlier_outputs_are_never_copied(client, double):
    x, y = client.empty((4, 1000)), client.empty((4, 1000))
    x[...], y[...] = 1, 0
    first = double.infer({"x": x})
    second = double.infer({"x": Lent(first["y"][1:3])}, out={"y": y[2:]})
    third = double.infer({"x": y[2:3]}, out={"y": Lent(y[:1])})
    assert [result.stats.bytes_copied for result in (first, second, third)] == [0, 0, 0]
    assert y[:, 0].tolist() == [8, 0, 4, 4] and np.shares_memory(second["y"], y)
    assert np.shares_memory(np.from_dlpack(first["y"]), first["y"])

    for private in (x.copy(), np.asfortranarray(x), x.astype(np.float16)):
        assert double.infer({"x": private}).stats.bytes_copied == x.nbytes


def test_an_output_can_land_in_any_array_of_its_type_and_shape(client):
    pair = client.load(FIXTURES / "pair.onnx")
    feeds = {name: np.ones((2, 3), np.float32) for name in "ab"}
    private = np.zeros((2, 3), "f4"), np.zeros((2, 3), ">f4"), client.empty((3, 2)).T
    copied = pair.infer(feeds).stats.bytes_copied
    for call in (pair.infer, lambda *given, **named: pair.submit(*given, **named).result()):
        for place in (*private, client.empty((2, 3))):
            place[...] = 0
            result = call(feeds, out={"sum": place})
            assert list(result) == ["sum", "mixed"] and result["sum"] is place
            # A shared place spares the daemon its copy into the reply.
            more = place.nbytes if any(place is it for it in private) else -place.nbytes
            assert (place == 2).all() and result.stats.bytes_copied == copied + more
    assert list(pair.infer(feeds, outputs=["mixed"], out={"sum": private[0]})) == ["mixed", "sum"]
    assert list(pair.infer(feeds, outputs=["mixed"])) == ["mixed"]

    wrong = [np.zeros((2, 3)), np.zeros(6, "f4"), client.empty((2, 2)), read_only(feeds["a"]), [0]]
    for options in [{"out": {"sum": place}} for place in wrong] + [
        {"out": {"sum": None}},
        {"outputs": ["total"]},
        {"outputs": []},
    ]:
        with pytest.raises(pillion.InvalidRequest, match="sum|outputs"):
            pair.infer(feeds, **options)
    with pytest.raises(pillion.InvalidRequest, match="a dict with the inputs"):
        pair.infer(feeds["a"])


def test_shared_memory_that_the_program_has_already_is_used_in_place(client, double, tmp_path):
    named, unlinked = SharedMemory(create=True, size=8192), SharedMemory(create=True, size=8192)
    unlinked.unlink()
    with os.fdopen(os.memfd_create("frames"), "r+b") as memfd:
        memfd.truncate(3 * 8192)
        for memory in (named, unlinked, mmap.mmap(memfd.fileno(), 8192, offset=8192)):
            x, y = client.register(memory).view(np.float32).reshape(2, 1, 1024)
            x[...] = 3
            assert double.infer({"x": x}, out={"y": y}).stats.bytes_copied == 0
            assert (np.frombuffer(getattr(memory, "buf", memory), np.float32)[1024:] == 6).all()
    del x, y
    eventually(lambda: client.status()["clients"][0]["regions"] == 0)
    named.unlink()

    ours = client.empty(4)
    assert np.shares_memory(client.register(ours), ours)
    for memory, words in [
        (np.zeros(4), "private to its process"),
        (mmap.mmap(-1, 8), "cannot be opened"),
        (ours[::2], "contiguous"),
        (3, "got int"),
    ]:
        with pytest.raises(pillion.InvalidRequest, match=words):
            client.register(memory)


def test_a_result_outlives_everything_else(daemon):
    client = pillion.connect(daemon.socket)
    model, x = client.load(FIXTURES / "double.onnx"), client.empty((1, 5000))
    x[...] = 1
    result = model.infer({"x": x})
    row, copy = result["y"][0, 10:], pickle.loads(pickle.dumps(result))
    assert copy.stats == result.stats
    del result
    x[...] = 7
    for _ in range(50):
        model.infer({"x": x})
    client.close()
    with pytest.raises(pillion.Unavailable, match="closed"):
        model.infer({"x": x})
    del client, model
    gc.collect()
    daemon.stop()
    assert (row == 2).all() and (x == 7).all() and (copy["y"] == 2).all()


def test_steady_calls_keep_nothing(client, double):
    x = np.ones((1, 5000), np.float32)
    lent = Lent(x)

    def mappings():
        for _ in range(2000):
            double.infer({"x": x})
            double.infer({"x": lent}, out={"y": client.empty(x.shape)})
        with open("/proc/self/maps") as maps:
            return maps.read().count("memfd:pillion"), sys.getrefcount(x)

    assert mappings() == mappings()


def test_minilm_agrees_with_onnx_runtime_and_describes_itself(client):
    model = client.load(
        FIXTURES / "minilm.onnx",
        max_batch=np.int64(4),
        max_wait=0.001,
        pad={"axis": 1, "buckets": (8, 16)},
    )
    feeds = sentence(np.random.default_rng(2), 7, rows=6)
    assert_agree(model.infer(feeds), direct(FIXTURES / "minilm.onnx")(feeds), 1e-4)
    assert model.inputs[0] == pillion.TensorSpec(
        "input_ids", "int64", (-1, -1), ("batch_size", "sequence_length")
    )
    status = client.status()["models"][0]
    assert (model.max_batch, status["max_wait_us"], status["pad"]["buckets"]) == (4, 1000, [8, 16])
