"""The manual's examples run, its commands run or parse, and its links lead somewhere."""

import json
import re
import shlex
import subprocess
import textwrap
from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import steelblocks
from examples.draw_scratch import draw_scratch
from steelblocks.cli import build_parser, main
from steelblocks.harness.training import train
from steelblocks.models import Switches
from tests.harness.sets import picture, put, write_set
from tests.maps import assert_all_close, result_and_gradients
from tests.plain import recipes

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "steelblocks/weights/README.md", *sorted((ROOT / "docs").rglob("*.md"))]
RECIPES = ROOT / "docs/recipes.md"
TRAINING = ROOT / "docs/training.md"  # tests/cli runs its examples, with data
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
    return re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)", prose)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text(encoding="utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def pages_with(find):
    return pytest.mark.parametrize("page", [page for page in PAGES if find(page)], ids=lambda page: page.name)


def run_examples(page):
    """In the current folder, beside the picture that the manual has its reader draw. Gives their variables."""
    draw_scratch().save("scratch.png")
    namespace = {"__name__": "__main__"}
    for block in blocks(page, "python"):
        exec(compile(block, page, "exec"), namespace)
    return namespace


@pages_with(lambda page: page not in (RECIPES, TRAINING) and blocks(page, "python"))
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(page)


def test_the_recipes_pictures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = SimpleNamespace(**run_examples(RECIPES))
    found.plt.close("all")
    assert Path("points.png").exists()
    assert found.grid[[0, 1, -1]].tolist() == [[1, 1], [1, 2], [5, 5]]
    assert 0 < (found.points - found.grid).abs().max() < 1
    assert found.heat[:, 15:19].sum() > 0.5 * found.heat.sum()  # the scratch's four columns, of 28


def test_the_recipes_equal_their_usual_forms():
    cases = {
        "dcnv3": [(2, 5, 7, 12), (2, 5, 7, 54), (2, 5, 7, 27)],
        "snake": [(2, 3, 6, 9), (2, 7, 6, 9), (4, 3, 1, 7)],
    }
    for name, shapes in cases.items():
        maps = [torch.randn(shape, requires_grad=True) for shape in shapes]
        forms = recipes.from_manual(name), getattr(recipes, name)
        assert_all_close(*(result_and_gradients(form, *maps) for form in forms))


@pages_with(commands)
def test_commands_parse(page):
    parser = build_parser()
    for arguments in commands(page):
        if not {"--help", "--version"} & set(arguments):
            assert parser.parse_args(arguments).command == arguments[0]


def test_commands_run_in_the_manuals_order(tmp_path, monkeypatch):
    """On a few small pictures, for one epoch."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(train, "plot_history", lambda *_: None)
    monkeypatch.setattr(train, "plot_scores", lambda *_: None)
    for name in ("DATA", "NEW-DATA", "NEU-DET"):
        for path in write_set(Path(name)).glob("xml/*"):
            put(path, path.read_text().replace(">pit<", ">patches<").replace(">scratch<", ">scratches<"))
    for name in ("scratch.png", "new-images/a.png"):
        put(Path(name), picture(0)[0])
    pages = ("data", "training", "predicting", "pretrained", "checkpoints", "integrations")
    for arguments in dict.fromkeys(tuple(words) for name in pages for words in commands(ROOT / f"docs/{name}.md")):
        short = ["--epochs", "1", "--image-size", "64", "--learning-rate", "0"] if arguments[0] == "train" else []
        assert main([*arguments, *short]) == 0, arguments
    assert json.loads(Path("runs/mine/run.json").read_text())["weights"] == "neu-det"
    tuned, shipped = steelblocks.load("runs/mine/last.safetensors"), steelblocks.load("neu-det")
    torch.testing.assert_close(tuned.model[1].conv.weight, shipped.model[1].conv.weight)


@pytest.mark.parametrize(("loop", "count"), [(0, 8), (1, 17)])
def test_the_experiments_loops_give_each_model_and_seed_a_folder(loop, count):
    script = 'steelblocks() { echo "$@"; }\n' + blocks(ROOT / "docs/experiments.md", "sh")[loop]
    lines = subprocess.run(["bash", "-ec", script], capture_output=True, text=True, check=True).stdout.splitlines()
    *runs, comparison = map(build_parser().parse_args, map(str.split, lines))
    assert len({run.out for run in runs}) == len(runs) == 5 * count
    assert all(run.out.match(str(*comparison.runs)) for run in runs)
    configs = set()
    for run in runs[:count]:
        switches = {s.name: getattr(run, s.name) for s in fields(Switches) if getattr(run, s.name) is not None}
        with torch.device("meta"):
            configs.add(json.dumps(steelblocks.create_model(run.name, **switches).config))
    assert len(configs) == count


@pages_with(links)
def test_links_exist(page):
    for file, anchor in links(page):
        target = page.parent / (file or page.name)
        assert target.exists()
        assert not anchor or anchor in anchors(target)
