"""What the Markdown files name must exist. test_manual_samples.py runs their code."""

import functools
import re
import shlex
import subprocess
import textwrap
from collections import Counter
from typing import NamedTuple

import numpy as np
import pytest
from harness import FIXTURES, ROOT, pillion, succeeded
from pillion import InvalidRequest

FENCE = re.compile(r"^ *```(\w*)[^\n]*\n(.*?)^ *```$", re.M | re.S)
SPAN = re.compile(r"(`+)(.+?)\1", re.S)
HEADING = re.compile(r"^#+ (.*)", re.M)
PRODUCT = ["daemon", "client-rs/src", "client-py", "memory/src"]


def tracked(*patterns):
    command = ["git", "ls-files", "-z", "--", *patterns]
    listed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    return succeeded(listed).split("\0")[:-1]


PAGES = tracked("*.md")


class Sample(NamedTuple):
    page: str
    language: str
    code: str


def prose(page):
    return FENCE.sub("", (ROOT / page).read_text())


def anchors(text):
    """As GitHub makes them, in order."""
    headings = HEADING.findall(text.lower())
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def samples_of(page):
    """Named as `docs/c.md#providers c`, and a section's second one as `docs/c.md#providers c 2`."""
    text, seen = (ROOT / page).read_text(), Counter()
    for fence in FENCE.finditer(text):
        section = ["", *anchors(FENCE.sub("", text[: fence.start()]))][-1]
        language = fence[1] or "text"
        name = f"{page}#{section} {language}"
        seen[name] += 1
        number = f" {seen[name]}" if seen[name] > 1 else ""
        yield name + number, Sample(page, language, textwrap.dedent(fence[2]))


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
    named = re.findall(r"\b(?:pillion|PILLION)_\w+", prose("docs/c.md"))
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


def test_the_product_has_the_note_that_monitoring_shows():
    note = SAMPLES["docs/monitoring.md#status-and-top text"].code.strip()
    _, counts, reason = re.sub(r"\d+", "…", note).split(": ")
    assert is_among(counts, product_strings()) and is_among(reason, product_strings())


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
