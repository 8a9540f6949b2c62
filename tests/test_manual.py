"""The examples of the README and of docs/ keep running."""

import re
import shlex
from pathlib import Path

import matplotlib
import pytest
from stand_ins import stand_in

from cubesr import cli, demo

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^(?:<!-- not run: (?P<excuse>.+?) -->\n)?```(?P<language>.*)\n(?P<code>(?s:.*?))^```$", re.M)


def iter_blocks(page, language):
    return [block for block in BLOCK.finditer(page.read_text("utf-8")) if block["language"] == language]


def commands():
    scripts = (block["code"].replace("\\\n", " ") for page in PAGES for block in iter_blocks(page, "sh"))
    return [line for script in scripts for line in script.splitlines() if line.startswith("cubesr ")]


@pytest.fixture(scope="module")
def years(tmp_path_factory):
    return demo.make_years(tmp_path_factory.mktemp("years"))


@pytest.mark.parametrize("page", [page for page in PAGES if iter_blocks(page, "python")], ids=lambda page: page.name)
def test_python_examples_run(page, years, tmp_path, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    stand_in(monkeypatch, *years)
    names = {}
    for block in iter_blocks(page, "python"):
        lines_before = "\n" * block.string.count("\n", 0, block.start("code"))  # so that a traceback shows the page
        code = compile(lines_before + block["code"], page, "exec")
        if not block["excuse"]:
            exec(code, names)


@pytest.mark.parametrize("line", commands())
def test_commands_parse(line):
    assert cli._parser().parse_args(shlex.split(line, comments=True)[1:]).run


def test_no_example_escapes():
    found = [(page.name, block) for page in PAGES for block in BLOCK.finditer(page.read_text("utf-8"))]
    assert [name for name, block in found if block["excuse"]] == ["clusters.md", "clusters.md"]
    assert {block["language"] for _, block in found if not block["language"].startswith("{")} <= {
        "python",
        "sh",
        "text",
    }
    assert 2 * len(found) == sum(page.read_text("utf-8").count("```") for page in PAGES)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_files_that_a_page_names_exist(page):
    text = BLOCK.sub("", page.read_text("utf-8"))
    links = re.findall(r"\]\((?!\w+:)([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []
    paths = re.findall(r"`((?:cubesr|tests|benchmarks|\.ci)/[\w./-]*|[\w/]+\.py)[` ]", text)
    folders = [ROOT, ROOT / "cubesr", ROOT / "benchmarks"]
    assert [path for path in paths if not any((folder / path).exists() for folder in folders)] == []
