import importlib
from types import SimpleNamespace

import pytest
from frameworks.job_lightning import Recording, fit

from seqbatch import even_steps
from seqbatch._frameworks import dataloader

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::lightning")]


@pytest.mark.parametrize("name", ["lightning.pytorch", "pytorch_lightning"])
def test_the_installed_version_has_each_name(name):
    package = importlib.import_module(name)
    loop = package.Trainer(accelerator="cpu", logger=False).fit_loop
    assert isinstance(loop, package.loops._FitLoop)
    steps = loop.epoch_loop.batch_progress.current
    assert (steps.ready, steps.completed, loop.epoch_progress.current.processed) == (0, 0, 0)


class Even(Recording):
    def train_dataloader(self):
        return even_steps(super().train_dataloader(), prefetched=1)


def test_a_loop_that_we_do_not_know_is_refused_where_its_epoch_is_needed(tmp_path, monkeypatch):
    # Lightning itself needs the name, so it is hidden only from us.
    modules = {"lightning.pytorch": SimpleNamespace(loops=SimpleNamespace())}
    monkeypatch.setattr(dataloader, "sys", SimpleNamespace(modules=modules))
    assert fit(Recording(), tmp_path)
    with pytest.raises(RuntimeError, match=r"this version of lightning.*_FitLoop"):
        fit(Even(), tmp_path / "even")
