"""The manual as `make docs` builds it."""

import json
import shutil
import subprocess
import sys

import griffe
import pillion
import pytest
from harness import PATIENCE, ROOT, succeeded

MOST_WORDS = 20_000


def build(folder, site):
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", site]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=PATIENCE)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    succeeded(build(ROOT, folder))
    return folder


def test_the_manual_stays_short():
    assert sum(len(page.read_text().split()) for page in ROOT.glob("docs/**/*.md")) <= MOST_WORDS


def test_search_finds_pages_docstrings_and_headers(site):
    entries = json.loads((site / "search/search_index.json").read_text())["docs"]

    def pages_with(word):
        return {entry["location"].partition("#")[0] for entry in entries if word in entry["text"]}

    assert "configuration/" in pages_with("PILLION_SOCKET")
    assert "python-reference/" in pages_with(pillion.connect.__doc__.splitlines()[0])
    assert "source/client-c/include/pillion.h/" in pages_with("pillion_request_infer")


def test_every_table_and_sample_is_rendered(site):
    pages = [page for page in site.rglob("index.html") if site / "source" not in page.parents]
    raw = [page for page in pages if "```" in page.read_text() or "| ---" in page.read_text()]
    assert pages and not raw


def test_the_reference_has_each_public_name(site):
    page = (site / "python-reference/index.html").read_text()
    assert [name for name in pillion.__all__ if f'id="pillion.{name}"' not in page] == []


def test_each_public_name_has_a_docstring():
    package = griffe.load("pillion", search_paths=[ROOT / "client-py/python"])
    exported = [package[name] for name in pillion.__all__]
    members = [it for owner in exported if owner.is_class for it in owner.all_members.values()]
    public = [it for it in exported + members if not it.name.startswith("_")]
    assert members and [it.path for it in public if not it.docstring] == []


def test_a_broken_link_fails_the_build(tmp_path):
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    shutil.copy(ROOT / "mkdocs.yml", tmp_path)
    (tmp_path / "scripts").symlink_to(ROOT / "scripts")
    (tmp_path / "docs/python-reference.md").write_text("[a](calls.md#nowhere) [b](../nothing.rs)")
    result = build(tmp_path, tmp_path / "site")
    warnings = "".join(line for line in result.stderr.splitlines() if "WARNING" in line)
    assert result.returncode == 1 and "#nowhere" in warnings and "nothing.rs" in warnings
