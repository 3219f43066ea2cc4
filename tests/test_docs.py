import doctest
import re

import numpy as np
import pytest
import torch
from support import ROOT, write_noise
from torch.utils.data import DataLoader

import seqbatch

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = re.compile(r"^```(python|pycon)\n(.*?)^```", re.MULTILINE | re.DOTALL)
FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


def in_a_worker(*arguments, **options):
    return DataLoader(*arguments, num_workers=1, **options)


def run_examples(page, loader=DataLoader):
    """A page's blocks share one namespace, in which `dataset` is (noisy, clean) pairs."""
    pairs = [tuple(np.random.default_rng(n).normal(size=(2, 5 + n % 40, 13))) for n in range(300)]
    names = {"np": np, "torch": torch, "DataLoader": loader, "dataset": pairs}
    for kind, code in EXAMPLES.findall(page.read_text(encoding="utf-8")):
        if kind == "python":
            exec(code, names)
            continue
        test = doctest.DocTestParser().get_doctest(code, names, page.name, str(page), 0)
        assert not doctest.DocTestRunner(optionflags=FLAGS).run(test, clear_globs=False).failed
        names = test.globs


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if EXAMPLES.search(page.read_text("utf-8"))],
    ids=lambda page: page.name,
)
def test_the_examples_on_a_page_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("noisy", "clean"):
        for number in range(3):
            write_noise(tmp_path / folder / f"{number}_a.wav", 4000 * (1 + number))
    (tmp_path / "clips.csv").write_text("path,start,end,label\nnoisy/2_a.wav,0.25,0.75,yes\n")
    run_examples(page)


def test_the_fixes_for_errors_work_in_workers_too():
    run_examples(ROOT / "docs" / "errors.md", in_a_worker)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_reference_lists_every_public_name():
    text = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    modules = (seqbatch, seqbatch.audio, seqbatch.bench, seqbatch.hf)
    assert [name for module in modules for name in module.__all__ if name not in text] == []
