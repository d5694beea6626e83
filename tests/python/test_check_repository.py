"""`pillion check` of other servers' repositories."""

import shutil

import pytest
from harness import FIXTURES, ROOT, assert_fails, pillion, succeeded

SAMPLES = ROOT / "tests/fixtures"


@pytest.fixture
def repository(tmp_path):
    repository = shutil.copytree(SAMPLES / "triton/ensemble", tmp_path / "repository")
    (repository / "double/1").mkdir()
    shutil.copy(FIXTURES / "double.onnx", repository / "double/1/model.onnx")
    return repository


def add(file, text):
    file.write_text(f"{file.read_text()}\n{text}")


def test_a_warning_fails_nothing(repository):
    add(repository / "double/config.pbtxt", "optimization { cuda { graphs: true } }")
    report = succeeded(pillion("check", repository))
    assert report.count("warning:") == 1 and "`optimization.cuda` only tunes" in report
    assert all(name in report for name in ("parse runs in Python", "double", "sentence"))


def test_a_refusal_has_every_reason_and_reaches_the_ensemble(repository):
    add(repository / "double/config.pbtxt", 'runtime: "mine.so" batch_input { }')
    result = pillion("check", repository)
    assert_fails(result, "2 of 4 models are refused")
    assert result.stdout.count("  refused: ") == 3
    for words in "double is refused", "`runtime`", "ragged", "sentence is refused", "parse runs":
        assert words in result.stdout


def test_a_configuration_alone_needs_no_weights():
    for path in "triton/ensemble", "triton/ensemble/double/config.pbtxt", "amd/chain/config.toml":
        assert "refused" not in succeeded(pillion("check", "--config-only", SAMPLES / path))
    assert "it has no version" in pillion("check", SAMPLES / "triton/ensemble").stdout


def test_a_fault_in_the_text_names_its_line(tmp_path):
    (tmp_path / "config.pbtxt").write_text('name: "mine"\nmax_batch: 4\n')
    result = pillion("check", "--config-only", tmp_path / "config.pbtxt")
    assert_fails(result, "1 of 1")
    assert "line 2" in result.stdout and "max_batch" in result.stdout


def test_a_configuration_that_would_not_be_read_is_named(repository):
    folder = repository / "double"
    (folder / "config.pbtxt").rename(folder / "Config.pbtxt")
    result = pillion("check", repository)
    assert_fails(result, "2 of 4 models are refused")
    assert '"Config.pbtxt" is not read' in result.stdout

    (folder / "1/model.onnx").rename(folder / "model.onnx")
    assert_fails(pillion("check", folder), "Config.pbtxt", "1/model.onnx")
