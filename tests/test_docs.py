"""The manual's examples run, its commands parse, and its links lead somewhere."""

import re
import shlex
import textwrap
from pathlib import Path

import pytest

from steelblocks.cli import build_parser

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def blocks(page, *languages):
    """Each block in one of the languages, after enough blank lines that a traceback gives the page's line numbers."""
    text = page.read_text(encoding="utf-8")
    return [
        "\n" * text.count("\n", 0, found.start(2)) + textwrap.dedent(found[2])
        for found in FENCE.finditer(text)
        if found[1] in languages
    ]


def commands(page):
    """The arguments of each `steelblocks` command, but for those in which the shell fills something in."""
    lines = "".join(blocks(page, "sh", "bash")).replace("\\\n", " ").splitlines()
    found = [re.match(r"\s*steelblocks ([^|>;&]*)", line) for line in lines if "$" not in line]
    return [shlex.split(match[1], comments=True) for match in found if match]


def links(page):
    prose = re.sub(r"`[^`]*`", "", FENCE.sub("", page.read_text(encoding="utf-8")))
    return re.findall(r"\]\((?!\w+:)([^)#\s]+)", prose)


def pages_with(find):
    return pytest.mark.parametrize("page", [page for page in PAGES if find(page)], ids=lambda page: page.name)


@pages_with(lambda page: blocks(page, "python"))
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in blocks(page, "python"):
        exec(compile(block, page, "exec"), namespace)


@pages_with(commands)
def test_commands_parse(page):
    parser = build_parser()
    for arguments in commands(page):
        if not {"--help", "--version"} & set(arguments):
            assert parser.parse_args(arguments).command == arguments[0]


@pages_with(links)
def test_links_exist(page):
    assert [link for link in links(page) if not (page.parent / link).exists()] == []
