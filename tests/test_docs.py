"""Every example in the docs and docstrings runs, and so does every tutorial."""

import doctest
import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import gbpipes

PROJECT = Path(__file__).resolve().parents[1]
EXTRAS = "dgl|torch_geometric|torchdata|torchmetrics|matplotlib|scipy"
PAGES = [page for pattern in ("*.md", "docs/**/*.md", "tutorials/*.md") for page in sorted(PROJECT.glob(pattern))]
SOURCES = [path for path in sorted((PROJECT / "gbpipes").rglob("*.py")) if ">>>" in path.read_text(encoding="utf-8")]


def examples_in(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def label(path):
    return path.relative_to(PROJECT).as_posix()


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    monkeypatch.setenv("PYTHONPATH", str(PROJECT), prepend=os.pathsep)
    yield
    gbpipes.seed(None)


def skip_for_missing_extra(run):
    try:
        run()
    except ImportError as error:
        if not re.search(EXTRAS, str(error)):
            raise
        pytest.skip(str(error))


@pytest.mark.parametrize("page", [page for page in PAGES if examples_in(page)], ids=label)
def test_the_examples_of_a_page_run_in_order(page):
    code = compile("\n".join(examples_in(page)), label(page), "exec")
    skip_for_missing_extra(lambda: exec(code, {"__name__": "example"}))


@pytest.mark.parametrize("page", PAGES, ids=label)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([\w./-]+)(?:#[^)]*)?\)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("source", SOURCES, ids=label)
def test_docstring_examples_print_what_they_show(source):
    module = importlib.import_module(label(source).removesuffix(".py").removesuffix("/__init__").replace("/", "."))
    names = {"gb": gbpipes, "np": np, "torch": torch}
    failed, tried = doctest.testmod(module, extraglobs=names, optionflags=doctest.NORMALIZE_WHITESPACE)
    assert tried and not failed


@pytest.mark.parametrize("script", sorted((PROJECT / "tutorials").glob("*.py")), ids=label)
def test_a_tutorial_runs_and_prints_its_result(script):
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    if missing := re.search(f"No module named '({EXTRAS})", done.stderr):
        pytest.skip(missing[0])
    assert done.returncode == 0, done.stderr
    assert done.stdout.strip()


@pytest.mark.parametrize("name", ["gbpipes", "gbpipes.nn", "gbpipes.pyg", "gbpipes.testing"])
def test_the_reference_lists_every_public_name_once(name):
    if name == "gbpipes.pyg":
        pytest.importorskip("torch_geometric")
    page = PROJECT / "docs" / "reference" / f"{name.removeprefix('gbpipes.')}.md"
    listed = re.findall(r"^::: (\S+)$", page.read_text(encoding="utf-8"), re.MULTILINE)
    assert sorted(listed) == sorted(f"{name}.{public}" for public in importlib.import_module(name).__all__)


def test_every_tutorial_is_listed():
    listed = re.findall(r"\]\((\w+\.py)\)", (PROJECT / "tutorials" / "README.md").read_text(encoding="utf-8"))
    assert sorted(listed) == sorted(script.name for script in (PROJECT / "tutorials").glob("*.py"))
