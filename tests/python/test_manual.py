"""What the Markdown files name must exist. test_manual_samples.py runs their code."""

import functools
import re
import shlex
import subprocess

import numpy as np
import pytest
from harness import FIXTURES, ROOT, pillion, succeeded
from manual import anchors, is_shown, prose, samples_of
from pillion import Error, InvalidRequest

SPAN = re.compile(r"(`+)(.+?)\1", re.S)
PRODUCT = ["daemon", "client-ort/src", "client-py", "client-rs/src", "memory/src", "schemas/src"]
# pillion sets these for its own processes.
INTERNAL_VARIABLES = {
    "PILLION_RUN_PROGRAM",
    "PILLION_RUN_SUMMARY",
    "PILLION_SUPERVISED",
    "PILLION_TRITON_MODEL",
}


def tracked(*patterns):
    command = ["git", "ls-files", "-z", "--", *patterns]
    listed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    return succeeded(listed).split("\0")[:-1]


PAGES = tracked("*.md")
SAMPLES = {name: sample for page in PAGES for name, sample in samples_of(page)}


def commands(script):
    return [line.strip() for line in script.replace("\\\n", "").splitlines() if line.strip()]


def uses(program):
    """The page and the arguments of each use, in a code span or a shell block."""
    lines = [(page, span[2]) for page in PAGES for span in SPAN.finditer(prose(page))]
    for page, language, code in SAMPLES.values():
        lines += [(page, line) for line in commands(code) if language == "sh"]
    for page, line in lines:
        for command in re.split(r"&&|[;|]", line):
            if found := re.match(rf"\s*(?:sudo )?(?:\w+=\S* )*{program}\s(.*)", command, re.S):
                yield page, shlex.split(found[1], comments=True)


def assert_all(holds, cases):
    cases = list(cases)
    failed = [" ".join(case) for case in cases if not holds(*case)]
    assert cases and not failed, "\n".join(failed)


def test_links_lead_to_a_file_and_one_heading():
    def resolves(page, link):
        file, _, anchor = link.partition("#")
        target = (ROOT / page).parent / file if file else ROOT / page
        return target.exists() and (not anchor or anchors(prose(target)).count(anchor) == 1)

    links = [
        (page, link)
        for page in PAGES
        for link in re.findall(r"\]\(([^)\s]+)", SPAN.sub("", prose(page)))
        if not re.match(r"\w+:", link)
    ]
    assert_all(resolves, links)


def test_pages_that_the_code_names_exist():
    command = ["git", "grep", "-ohE", r"docs/[a-z/-]+\.md(#[a-z0-9-]+)?", "--", ":!*.md"]
    named = succeeded(subprocess.run(command, cwd=ROOT, capture_output=True, text=True))

    def exists(page, _, anchor):
        return page in PAGES and (not anchor or anchor in anchors(prose(page)))

    assert_all(exists, {link.partition("#") for link in named.split()})


def test_make_has_each_target():
    rules = (ROOT / "Makefile").read_text()
    for included in re.findall(r"^include (\S+)", rules, re.M):
        rules += (ROOT / included).read_text()
    targets = " ".join(re.findall(r"^([^\s#:=][^:=\n]*):(?!=)", rules, re.M)).split()
    named = [(page, word) for page, words in uses("make") for word in words]
    named = [(page, word) for page, word in named if "=" not in word and word[0] != "-"]
    assert_all(lambda _, word: word in targets, named)


def test_pillion_has_each_command_and_flag():
    @functools.cache
    def flags_of(command):
        return re.findall(r"--[\w-]+", succeeded(pillion(command, "--help")))

    named = [
        (page, words[0], flag)
        for page, words in uses("pillion")
        for flag in ["--help", *re.findall(r"--\w[\w-]*", " ".join(words).partition(" -- ")[0])]
    ]
    assert_all(lambda _, command, flag: flag in flags_of(command), named)


def test_the_c_header_has_each_name():
    declared = re.findall(r"\w+", (ROOT / "client-c/include/pillion.h").read_text())
    named = re.findall(r"\b(?:pillion|PILLION)_\w+", prose("docs/c.md") + prose("docs/calls.md"))
    assert_all(lambda name: name in declared, zip(named))


@functools.cache
def product_strings():
    """The product's lines that hold a string, less its comments and its tests."""
    lines = []
    for file in tracked(*PRODUCT):
        if file.endswith((".rs", ".py")) and not re.search("test|fuzz|conformance", file):
            text = re.split(r"#\[cfg\(test\)\]\nmod \w+ \{", (ROOT / file).read_text())[0]
            lines += re.sub(r"\\\n\s*", "", text).replace('\\"', '"').splitlines()
    return [line for line in lines if '"' in line and not line.lstrip().startswith(("//", "# "))]


def quoted_messages():
    rows = [line for line in prose("docs/troubleshooting.md").splitlines() if line[:1] == "|"]
    rows = [row for row in rows if not row.startswith(("| message |", "| --- |"))]
    return [SPAN.match(row, len("| "))[2] for row in rows]


def is_among(message, lines):
    pattern = re.compile(".+".join(map(re.escape, message.split("…"))))
    return any(map(pattern.search, lines))


def test_the_product_has_each_message_of_troubleshooting():
    assert_all(lambda message: is_among(message, product_strings()), zip(quoted_messages()))


def first_column(page, section):
    """The names in code spans there, in the section's tables."""
    text = re.search(rf"^#+ {section}\n(.*?)(?=^#|\Z)", prose(page), re.M | re.S)[1]
    rows = [
        row
        for table in re.findall(r"^\| ---.*\n((?:\|.*\n)+)", text, re.M)
        for row in table.splitlines()
    ]
    return {span[2] for row in rows for span in SPAN.finditer(row.split("|")[1])}


@pytest.mark.parametrize(
    ("table", "page", "section"),
    [
        ("", "configuration", "The daemon"),
        ("[models.a]", "configuration", "Models"),
        ("[gateway]", "gateway", "Settings"),
        ("[frigate]", "frigate", "Settings"),
        ("[users.0]", "security", "Rights"),
        ("[quotas.user]", "sharing", "Quotas"),
        ("[pipelines.a.steps.b]", "pipelines", "Pipelines"),
    ],
)
def test_a_table_of_settings_has_the_programs_keys(tmp_path, table, page, section):
    file = tmp_path / "pillion.toml"
    file.write_text(f"{table}\nunheard_of = 1\n")
    keys = re.search(r"keys here are (.*)", pillion("check", file).stderr)[1].split(", ")
    assert first_column(f"docs/{page}.md", section) == set(keys)


def test_the_table_of_variables_has_the_programs_own_and_no_invented_one():
    listed = first_column("docs/configuration.md", "Environment variables")
    read = set(re.findall(r'"([A-Z]+_[A-Z0-9_]+)"', "\n".join(product_strings())))
    assert listed - read == set()
    assert {name for name in read - listed if name.startswith("PILLION_")} == INTERNAL_VARIABLES


def test_the_table_of_metrics_has_the_programs():
    source = (ROOT / "daemon/src/observe/metrics.rs").read_text()
    exported = set(re.findall(r'\.(?:gauge|counter|histogram)\(\s*"(\w+)"', source))
    assert first_column("docs/monitoring.md", "Metrics and probes") == exported


def test_the_table_of_errors_has_each_kind():
    kinds = {kind.__name__ for kind in Error.__subclasses__() if kind.__module__ == "pillion"}
    assert first_column("docs/calls.md", "Errors") == kinds


def test_the_table_of_commands_has_each():
    listed = re.findall(r"^  ([a-z]+)  ", succeeded(pillion("--help")), re.M)
    named = first_column("docs/monitoring.md", "Commands and monitoring")
    assert named == {f"pillion {command}" for command in listed if command != "help"}


def test_a_guides_output_may_differ_only_in_numbers_and_further_lines():
    shown = "MODEL  REQUESTS\n...\nminilm  800\n"
    assert is_shown("waiting\nMODEL REQUESTS\nminilm 1000\n", shown)
    assert not is_shown("MODEL CALLS\nminilm 800\n", shown)
    assert not is_shown("minilm 800\nMODEL REQUESTS\n", shown)


@pytest.mark.parametrize(
    ("model", "inputs", "message"),
    [
        ("double", {"x": np.ones(3, "float32")}, "expected …, got …"),
        ("pair", {"a": [[1, 2, 3]]}, "input … is missing"),
        ("lookup", {"ids": [[500]]}, "expected indices from … to …, got …"),
    ],
)
def test_a_bad_request_gets_the_message_of_troubleshooting(client, model, inputs, message):
    """The source has many strings like these, so finding one there says little."""
    with pytest.raises(InvalidRequest) as refusal:
        client.load(FIXTURES / f"{model}.onnx").infer(inputs)
    assert message in quoted_messages() and is_among(message, [str(refusal.value)])
