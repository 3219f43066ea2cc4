import importlib
from types import SimpleNamespace

import pytest
from frameworks.job_lightning import Recording, fit

from seqbatch._frameworks import dataloader

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::lightning")]


@pytest.mark.parametrize("name", ["lightning.pytorch", "pytorch_lightning"])
def test_the_installed_version_has_each_name(name):
    package = importlib.import_module(name)
    trainer = package.Trainer(accelerator="cpu", logger=False)
    loop = trainer.fit_loop
    assert isinstance(loop, package.loops._FitLoop)
    steps = loop.epoch_loop.batch_progress.current
    assert (steps.ready, steps.completed, loop.epoch_progress.current.processed) == (0, 0, 0)
    assert not loop.epoch_loop._num_ready_batches_reached()
    assert callable(trainer._data_connector._requires_distributed_sampler)
    assert callable(trainer._checkpoint_connector._restore_modules_and_callbacks)
    assert callable(loop.epoch_loop._results.update_metrics)
    assert isinstance(package.overrides.distributed._IndexBatchSamplerWrapper, type)


def test_a_loop_that_we_do_not_know_is_refused(tmp_path, monkeypatch):
    # Lightning itself needs the name, so it is hidden only from us.
    modules = {"lightning.pytorch": SimpleNamespace(loops=SimpleNamespace())}
    monkeypatch.setattr(dataloader, "sys", SimpleNamespace(modules=modules))
    with pytest.raises(RuntimeError, match="this version of lightning"):
        fit(Recording(), tmp_path)
