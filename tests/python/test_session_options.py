"""No option that can change an answer is passed over."""

import sys

import numpy as np
import onnxruntime
import pillion
import pytest
from harness import FIXTURES, assert_fails, save, succeeded
from test_session import X, python, scaling

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

Level, CPU = onnxruntime.GraphOptimizationLevel, "CPUExecutionProvider"
# From the basic level on, (1 / x) * x becomes x / x, which does not overflow.
RECIPROCAL = "(float[N,3] x) => (float[N,3] y) { r = Div(one, x)  y = Mul(r, x) }"
TINY = {"x": np.full((1, 3), 1e-39, np.float32)}
GELU = """(float[N,3] x) => (float[N,3] y) {
    p = MatMul(x, eye)  b = Add(p, zeros)
    d = Div(b, root)  e = Erf(d)  a = Add(e, one)  m = Mul(b, a)  y = Mul(m, half) }"""
NOISE = "(float[N,3] x) => (float[N,3] y) { y = RandomNormalLike%s(x) }"


def options(entries=(), **attributes):
    made = onnxruntime.SessionOptions()
    for name, value in attributes.items():
        setattr(made, name, value)
    for key, value in dict(entries).items():
        made.add_session_config_entry(key, value)
    return made


def answer(session, feed=TINY, run_options=None):
    return session.run(None, feed, run_options)[0].tolist()


def requests(daemon):
    return sorted(model["requests"] for model in daemon.models().values())


@pytest.fixture
def open_session(daemon):
    return lambda *given, **named: pillion.InferenceSession(*given, socket=daemon.socket, **named)


@pytest.fixture
def reciprocal(tmp_path):
    return save(tmp_path / "m.onnx", RECIPROCAL, one=np.float32(1))


def test_each_optimisation_level_is_a_shared_model_of_its_own(open_session, daemon, reciprocal):
    levels = {Level.ORT_DISABLE_ALL: np.inf, Level.ORT_ENABLE_BASIC: 1, Level.ORT_ENABLE_ALL: 1}
    for level, value in [*levels.items()] * 2:
        given = options(graph_optimization_level=level)
        theirs = answer(onnxruntime.InferenceSession(reciprocal, given))
        assert answer(open_session(reciprocal, given)) == theirs == [[value] * 3]
    assert requests(daemon) == [2, 2, 2]


def test_config_entries_reach_the_engine(open_session, daemon, tmp_path):
    numbers = {"root": np.sqrt(2), "one": 1, "half": 0.5, "eye": np.eye(3), "zeros": np.zeros(3)}
    path = save(tmp_path / "m.onnx", GELU, **{k: np.float32(v) for k, v in numbers.items()})
    rough = {"optimization.enable_gelu_approximation": "1", "session.x64quantprecision": "1"}
    answers = []
    for given in options(), options(rough, use_deterministic_compute=True):
        answers.append(answer(open_session(path, given), {"x": X}))
        assert answers[-1] == answer(onnxruntime.InferenceSession(path, given), {"x": X})
    assert answers[0] != answers[1] and requests(daemon) == [1, 1]


def test_the_same_file_with_other_options_never_takes_its_place(open_session, client, reciprocal):
    plain = open_session(reciprocal, options(graph_optimization_level=Level.ORT_DISABLE_ALL))
    client.unload("m")
    assert answer(open_session(reciprocal)) == [[1] * 3]
    assert answer(plain) == [[np.inf] * 3]


def test_the_check_at_load_has_the_options(daemon, tmp_path):
    path = save(tmp_path / "m.onnx", "(float[N,3] x) => (float[N,4] y) { y = Neg(x) }")
    succeeded(daemon.run("check", path))
    strict = '{ config = { "session.strict_shape_type_inference" = "1" } }'
    assert_fails(daemon.run("check", path, "--onnxruntime", strict), "ONNX Runtime refused")


def test_the_daemon_takes_no_entry_that_reaches_beyond_one_model(client, reciprocal, tmp_path):
    for words, config in [
        ("cannot honour", {"session.collect_node_memory_stats_to_file": str(tmp_path / "f")}),
        ("no NUL", {"session.x64quantprecision": "1\0"}),
        ("1024 bytes", {"session.x64quantprecision": "1" * 1025}),
    ]:
        with pytest.raises(pillion.InvalidRequest, match=words):
            client.load(reciprocal, onnxruntime={"config": config})


def test_a_session_keeps_to_its_threads(open_session, daemon, reciprocal):
    answer(open_session(reciprocal, options({}, intra_op_num_threads=1)))
    assert [model["threads"] for model in daemon.models().values()] == [1]


def test_denormals_are_zero_for_that_session_alone(open_session, daemon, tmp_path):
    path = save(tmp_path / "m.onnx", "(float[N,K] x) => (float[N,K] y) { y = Add(x, x) }")
    # It comes first, as ONNX Runtime sets a process up by its first session.
    flushing = open_session(path, options({"session.set_denormal_as_zero": "1"}))
    plain = open_session(path)
    # The second is large enough for all threads.
    for width in [3, 1 << 20] * 5:
        feed = {"x": np.full((1, width), 1e-39, np.float32)}
        assert not flushing.run(None, feed)[0].any() and plain.run(None, feed)[0].all()
    assert requests(daemon) == [10, 10]


def test_sessions_that_fix_an_axis_share_one_model(open_session, daemon, reciprocal):
    for rows in (1, 2):
        fixed = options()
        fixed.add_free_dimension_override_by_name("N", rows)
        session = open_session(reciprocal, fixed)
        assert [it.shape for it in session.get_inputs() + session.get_outputs()] == [[rows, 3]] * 2
        assert answer(session, {"x": np.ones((rows, 3), np.float32)}) == [[1] * 3] * rows
    assert requests(daemon) == [2]


def test_options_that_only_tune_share_the_plain_model(open_session, daemon, reciprocal):
    entries = {"session.intra_op.allow_spinning": "0", "session.set_denormal_as_zero": "0"}
    given = options(entries, inter_op_num_threads=1, enable_mem_pattern=False, logid="mine")
    run_options = onnxruntime.RunOptions()
    run_options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    run_options.log_severity_level = 4
    # onnxruntime passes over a provider that it lacks, with its options.
    providers = [("NoSuchProvider", {"fast": 1}), (CPU, {"device_id": 0, "prefer_nhwc": False})]
    answer(open_session(reciprocal, given, providers, enable_fallback=1), TINY, run_options)
    answer(open_session(reciprocal))
    assert requests(daemon) == [2]


def test_any_other_option_keeps_the_model_in_process(open_session, daemon, reciprocal):
    fixed = options()
    fixed.add_free_dimension_override_by_denotation("DATA_BATCH", 1)
    for words, value, keywords in [
        ("some.later.entry", 1, {"sess_options": options({"some.later.entry": "1"})}),
        ("add_free_dimension_override_by_denotation", 1, {"sess_options": fixed}),
        (f"{CPU}'s later", 1, {"providers": [CPU], "provider_options": [{"later": "1"}]}),
        ("disabled_optimizers", np.inf, {"disabled_optimizers": ["DivMulFusion"]}),
    ]:
        with pytest.warns(RuntimeWarning, match=f"not shared: .*{words}"):
            assert answer(open_session(reciprocal, **keywords)) == [[value] * 3]
    session = open_session(reciprocal)
    with pytest.warns(RuntimeWarning, match="not shared: .*later"):
        session.set_providers([(CPU, {"later": "1"})])
    assert answer(session) == [[1] * 3] and requests(daemon) == [0]


def test_a_run_with_any_other_option_has_the_sessions_own(open_session, daemon, reciprocal):
    given, unknown = (
        options(graph_optimization_level=Level.ORT_DISABLE_ALL),
        onnxruntime.RunOptions(),
    )
    session = open_session(reciprocal, given)
    given.graph_optimization_level = Level.ORT_ENABLE_ALL
    unknown.add_run_config_entry("some.later.entry", "1")
    with pytest.warns(RuntimeWarning, match=r"not shared: .*some\.later\.entry"):
        assert answer(session, TINY, unknown) == answer(session) == [[np.inf] * 3]
    assert requests(daemon) == [1]


@pytest.mark.parametrize(
    ("imports", "shared"),
    [("onnxruntime, pillion", 1), ("pillion, onnxruntime", 1), ("onnxruntime", 0)],
)
def test_the_order_of_imports_changes_no_answer(daemon, tmp_path, imports, shared):
    code = f"""
import sys, numpy, {imports}
plain, added = onnxruntime.SessionOptions(), onnxruntime.SessionOptions()
factor = onnxruntime.OrtValue.ortvalue_from_numpy(numpy.array(5, "float32"))
added.add_initializer("factor", factor)
import pillion
for options in plain, added:
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    print(pillion.InferenceSession(sys.argv[1], options).run(None, {{"x": [[1] * 3]}})[0].max())
"""
    result = python(daemon, code, scaling(tmp_path / "m.onnx", 2))
    assert succeeded(result) == "2.0\n5.0\n" and "is not shared" in result.stderr
    assert sum(requests(daemon)) == shared


def test_random_numbers_follow_their_seed(daemon, tmp_path):
    code = """
import sys, onnxruntime
def draw(path, count):
    session = onnxruntime.InferenceSession(path)
    return [session.run(None, {"x": [[1.0] * 3]})[0].tolist() for _ in range(count)]
noise, seeded, double = sys.argv[1:]
draw(noise, 1)
print(draw(seeded, 2))
onnxruntime.set_seed(7)
print(draw(noise, 2), draw(double, 3))
"""
    noise = save(tmp_path / "noise.onnx", NOISE % "")
    seeded = save(tmp_path / "seeded.onnx", NOISE % "<seed = 3.0>")
    arguments = code, noise, seeded, FIXTURES / "double.onnx"
    shared = daemon.run("run", "--", sys.executable, "-c", *arguments)
    assert succeeded(shared) == succeeded(python(daemon, *arguments))
    assert shared.stderr.count("is not shared") == 2 and requests(daemon) == [0, 1, 3]


@pytest.mark.parametrize("imports", ["pillion, onnxruntime", "onnxruntime"])
def test_a_seed_is_heeded_whenever_it_was_set(daemon, tmp_path, imports):
    code = f"""
import sys, {imports}
onnxruntime.set_seed(7)
import pillion
for module in onnxruntime, pillion:
    print(module.InferenceSession(sys.argv[1]).run(None, {{"x": [[1.0] * 3]}}))
"""
    result = python(daemon, code, save(tmp_path / "noise.onnx", NOISE % ""))
    theirs, ours = succeeded(result).splitlines()
    assert ours == theirs
