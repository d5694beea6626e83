"""How `make bench` runs its cases and writes the pages. The figures here are made up."""

import importlib
import shutil
import sys

import pytest
from harness import PATIENCE, ROOT

sys.path.append(str(ROOT / "tests/bench/report"))
pages, run, tables = map(importlib.import_module, ("pages", "run", "tables"))

MOST_WORDS = 1400
MACHINE = "2 virtual cores (Some Maker 9000 Processor @ 2.60GHz)"


def wanted():
    layout = tables.Tables({})
    layout.page("", has_plot=False), layout.readme("")
    return layout.absent


@pytest.fixture
def write(tmp_path):
    """Writes into copies of the real pages, and gives their text and the figures it lacked."""
    (tmp_path / "docs").mkdir()
    for page in pages.PAGE, pages.README:
        shutil.copy(ROOT / page, tmp_path / page)

    def write(names, value, plot=None):
        source = tmp_path / f"{value}.svg"
        if plot:
            source.write_text(plot)
        figures = dict.fromkeys(names, tables.Figure(value, 2 * value))
        setting = run.setting.sentence(sys.executable)
        absent = pages.write(tmp_path, tmp_path, figures, source, MACHINE, setting)
        return (tmp_path / pages.PAGE).read_text(), (tmp_path / pages.README).read_text(), absent

    return write


def test_a_whole_run_fills_every_table_and_leaves_the_prose(write, tmp_path):
    page, readme, absent = write(wanted(), 111, plot="<svg/>")
    assert not absent and tables.ABSENT not in page + readme
    assert "| no-op by ring | 222 µs | 111 µs | 2.00x better |" in page
    assert "| calls | 222/s | 111/s | **2.00x worse** |" in page
    assert MACHINE in readme and "| 0.222 ms | 0.111 ms | 2.00x better |" in readme
    assert (tmp_path / "docs" / tables.PLOT).read_text() == "<svg/>" and tables.PLOT in page
    assert len(page.split()) <= MOST_WORDS
    for text, path in (page, pages.PAGE), (readme, pages.README):
        assert pages.BLOCK.sub("", text) == pages.BLOCK.sub("", (ROOT / path).read_text())


def test_nothing_of_an_earlier_run_stands_in_for_a_case_that_failed(write, tmp_path):
    write(wanted(), 111, plot="<svg/>")
    lost = {name for name in wanted() if name.startswith(("streams.", "load."))}
    page, readme, absent = write(wanted() - lost, 333)
    assert absent == lost and tables.ABSENT in page and tables.ABSENT in readme
    assert "111" not in "".join(it[0] for it in pages.BLOCK.finditer(page + readme))
    assert tables.PLOT not in page and not (tmp_path / "docs" / tables.PLOT).exists()


def test_a_page_that_has_lost_a_marker_stops_both_from_being_written(write, tmp_path):
    (tmp_path / pages.README).write_text("<!-- bench:headline -->\n")
    with pytest.raises(ValueError, match=r"README.md has the blocks \[\]"):
        write(wanted(), 111)
    assert (tmp_path / pages.PAGE).read_text() == (ROOT / pages.PAGE).read_text()


def test_a_whole_run_has_just_the_cases_that_the_pages_show():
    assert {name.partition(".")[0] for name in wanted()} == set(run.ON_THE_PAGE)


@pytest.mark.parametrize(
    ("value", "shown"), [(0.012345, "0.0123"), (9.996, "10.0"), (1_217_400, "1,220,000"), (0, "0")]
)
def test_figures_have_three_digits(value, shown):
    assert tables.number(value) == shown


def test_a_ratio_that_was_found_round_by_round_decides():
    assert tables.comparison(tables.Figure(11, 10, 1.03), tables.MILLIS) == "**1.03x worse**"
    assert tables.comparison(tables.Figure(9, 10, 0.998), tables.MILLIS) == "level"
    assert tables.comparison(tables.Figure(11, 10, 0.9), tables.MILLIS) == "level"


def case(name, value, then=""):
    code = f"from figures import record; record({name!r}, {value}); {then}"
    return ["env", f"PYTHONPATH={ROOT}/tests/bench/alone", sys.executable, "-c", code]


def test_the_run_goes_on_after_a_failure_and_can_be_resumed(tmp_path):
    cases = {
        "fails": case("a", 1, "exit(3)"),
        "absent": [tmp_path / "nothing"],
        "silent": ["true"],
        "works": case("b", 2),
    }
    run.open_run(tmp_path, "here", resumes=False)
    assert run.run_cases(cases, tmp_path, PATIENCE) == ["fails", "absent", "silent"]
    assert run.read_figures(tmp_path, list(cases)) == {"b": tables.Figure(2)}

    with pytest.raises(SystemExit, match="no run of this build on this machine"):
        run.open_run(tmp_path, "elsewhere", resumes=True)
    run.open_run(tmp_path, "here", resumes=True)
    cases = {"fails": case("a", 3), "works": case("b", 4)}
    assert run.run_cases(cases, tmp_path, PATIENCE) == []
    assert run.read_figures(tmp_path, list(cases)) == {"a": tables.Figure(3), "b": tables.Figure(2)}

    run.open_run(tmp_path, "here", resumes=False)
    assert run.read_figures(tmp_path, list(cases)) == {}


def test_a_case_that_hangs_is_ended():
    assert run.run_case(["sleep", "1000"], None, 0.05) == "it took over 0.05 s"
