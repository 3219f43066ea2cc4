import doctest
import re
from functools import partial

import pytest
import torch
from support import ROOT, write_noise
from torch.utils.data import DataLoader

import seqbatch

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = re.compile(r"^```(python|pycon)\n(.*?)^```", re.MULTILINE | re.DOTALL)
SLOW_PAGES = ("deploying", "inference", "time-series", "transformers", "tutorial")
FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


def run_examples(page):
    """A page's blocks share one namespace. It starts empty, so that they can be pasted."""
    names = {}
    for kind, code in EXAMPLES.findall(page.read_text(encoding="utf-8")):
        if kind == "python":
            exec(code, names)
            continue
        test = doctest.DocTestParser().get_doctest(code, names, page.name, str(page), 0)
        assert not doctest.DocTestRunner(optionflags=FLAGS).run(test, clear_globs=False).failed
        names = test.globs


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.slow] if page.stem in SLOW_PAGES else [])
        for page in PAGES
        if EXAMPLES.search(page.read_text("utf-8"))
    ],
    ids=lambda page: page.name,
)
def test_the_examples_on_a_page_run(page, tmp_path, monkeypatch):
    if page.stem == "deploying" and torch.__version__ < "2.9":
        pytest.skip("the page needs torch's new ONNX exporter")
    monkeypatch.chdir(tmp_path)
    for folder in ("noisy", "clean"):
        for number in range(3):
            write_noise(tmp_path / folder / f"{number}_a.wav", 4000 * (1 + number))
    (tmp_path / "clips.csv").write_text("path,start,end,label\nnoisy/2_a.wav,0.25,0.75,yes\n")
    run_examples(page)


@pytest.mark.slow
@pytest.mark.parametrize("function", [seqbatch.hf.batch_by_length, seqbatch.hf.use_sampler])
def test_the_examples_that_need_a_trainer_run(function, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [test] = doctest.DocTestFinder().find(function)
    failed, attempted = doctest.DocTestRunner(optionflags=FLAGS).run(test)
    assert attempted
    assert not failed


@pytest.mark.slow
def test_the_fixes_for_errors_work_in_workers_too(monkeypatch):
    monkeypatch.setattr(torch.utils.data, "DataLoader", partial(DataLoader, num_workers=1))
    run_examples(ROOT / "docs" / "errors.md")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_reference_says_what_every_public_name_is_for():
    text = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    modules = (seqbatch, seqbatch.audio, seqbatch.bench, seqbatch.hf)
    names = {name for module in modules for name in module.__all__}
    assert set(re.findall(r"^\| `(\w+)` \| ", text, re.MULTILINE)) == names


def test_the_map_of_the_code_has_every_folder():
    text = (ROOT / "docs" / "code.md").read_text("utf-8")
    folders = {path.parent.name for path in (ROOT / "src" / "seqbatch").glob("*/__init__.py")}
    assert set(re.findall(r"^\| `(_\w+)` \|", text, re.MULTILINE)) == folders
