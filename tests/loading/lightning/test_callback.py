import pickle
import shutil
import sys

import lightning
import pytest
import torch
from loading.lightning.modules import fit, recorder, sampled, trainer
from support import ENVIRONMENT, ROOT, flat, python
from torch.utils.data import DataLoader

from seqbatch._loading.lightning.callback import Hooks

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::lightning")]

FROM_THE_WHEEL = """
import sys, lightning, pytorch_lightning
for package in (lightning.pytorch, pytorch_lightning):
    callbacks = package.Trainer(logger=False).callbacks
    [ours] = [one for one in callbacks if type(one).__name__ == "SeqbatchCallback"]
    assert isinstance(ours, package.Callback)
print(*(name for name in sys.modules if name.startswith("seqbatch")))
assert sys.modules["seqbatch"].__file__.startswith(sys.argv[1])

from pathlib import Path
from loading.lightning.modules import fit, sampled
whole = fit(sampled(), Path(sys.argv[2]), saving={"every_n_train_steps": 1})
assert fit(sampled(), Path(sys.argv[2]), resume=8) == whole[8:]
"""


def test_an_installed_wheel_gives_both_packages_the_callback_and_imports_little(
    tmp_path, monkeypatch
):
    project = tmp_path / "project"
    shutil.copytree(ROOT / "src" / "seqbatch", project / "src" / "seqbatch")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, project)
    site = tmp_path / "site"
    options = ["--no-deps", "--no-build-isolation", "--no-index", "--no-compile", "--quiet"]
    python("-m", "pip", "install", *options, "--target", site, project)
    separator = ";" if sys.platform == "win32" else ":"
    monkeypatch.setitem(ENVIRONMENT, "PYTHONPATH", f"{site}{separator}{ROOT / 'tests'}")
    imported = python("-c", FROM_THE_WHEEL, site, tmp_path, cwd=tmp_path).stdout.split()
    assert "seqbatch._loading.lightning.callback" in imported
    assert not [name for name in imported if name.startswith(("seqbatch._plan", "seqbatch._nn"))]


def without_ours(made):
    made.callbacks = [one for one in made.callbacks if not isinstance(one, Hooks)]
    return made


def test_resuming_without_the_callback_is_an_error(tmp_path):
    fit(sampled(), tmp_path, max_epochs=1)
    without_ours(trainer()).fit(recorder(), sampled())
    with pytest.raises(RuntimeError, match="only in an installed package"):
        without_ours(trainer()).fit(recorder(), sampled(), ckpt_path=tmp_path / "6.ckpt")


def test_a_trainer_with_other_loaders_saves_what_it_would_without_us(tmp_path):
    saved = []
    for made in (trainer(), without_ours(trainer())):
        made.fit(recorder(), DataLoader(range(8), 4))
        made.save_checkpoint(tmp_path / "last.ckpt")
        saved.append(repr(torch.load(tmp_path / "last.ckpt", weights_only=True)))
    assert saved[0] == saved[1]


def test_a_list_of_callbacks_may_be_reused(tmp_path):
    callbacks = [lightning.Callback()]
    whole = fit(sampled(), tmp_path, saving={"every_n_train_steps": 1})
    for stop in (2, 8):
        module = recorder()
        made = trainer(callbacks=callbacks)

        made.fit(module, sampled(), ckpt_path=tmp_path / f"{stop}.ckpt")
        assert module.seen == whole[stop:]
        [ours] = [one for one in made.callbacks if isinstance(one, Hooks)]
        assert type(pickle.loads(pickle.dumps(ours))) is type(ours)
    assert sum(isinstance(one, Hooks) for one in callbacks) == 2


@pytest.mark.parametrize("options", [{}, {"shuffle": False}, {"drop_last": True, "workers": 1}])
def test_predictions_come_in_the_order_of_the_dataset(options):
    loader = sampled(5, **options)
    sampler = loader.batch_sampler
    early = sampler.plan()
    predictions = torch.cat(trainer().predict(recorder(), loader))
    assert predictions.tolist() == list(range(24))
    assert flat(sampler.plan()) == list(range(24))
    assert early.restore(predictions).tolist() == sampler.gather(predictions.tolist())
    assert early.restore(predictions).tolist() == list(range(24))
    assert flat(batch.tolist() for batch in loader) == flat(sampler.plan()) != list(range(24))
    with pytest.raises(ValueError, match="another order"):
        early.restore(predictions)
