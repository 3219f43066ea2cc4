"""Who gets the `len` of a `Padded`, and that the frameworks which ask for it still work."""

import sysconfig

import pytest
import torch
from torch import nn

from seqbatch import Pad, PadCollator, masked_mean
from seqbatch._frameworks.callers import user_asks_for_len

SAMPLES = [{"x": torch.ones(1 + n, 2), "labels": float(n)} for n in range(5)]


def len_asked_by(module, file):
    code = compile("len(batch)", file, "eval")
    return eval(code, {"__name__": module, "batch": Pad()([[1]])})


@pytest.mark.parametrize(
    ("module", "file"),
    [
        ("rich.pretty", "/env/lib/site-packages/rich/pretty.py"),
        ("seqbatch._batch", "/checkouts/seqbatch/_batch/__init__.py"),
        ("pprint", f"{sysconfig.get_path('stdlib')}/pprint.py"),
        ("torch.nn", "/checkouts/pytorch/torch/nn/__init__.py"),
        ("_pydevd_bundle.pydevd_xml", "/editor/helpers/_pydevd_bundle/pydevd_xml.py"),
    ],
)
def test_a_library_gets_the_number_of_parts(module, file):
    assert len_asked_by(module, file) == 3


@pytest.mark.parametrize(
    ("module", "file"),
    [
        ("__main__", "<stdin>"),
        ("__main__", "/tmp/ipykernel_1/2.py"),
        ("torch_model", "/project/torch_model.py"),
    ],
)
def test_the_user_does_not(module, file):
    with pytest.raises(TypeError, match=r"len\(padded\.data\)"):
        len_asked_by(module, file)


def test_the_compilers_frames_tell_a_compiled_region_from_a_disabled_one():
    def as_len():
        return user_asks_for_len()

    def ask():
        return as_len()

    with torch.compiler.set_stance("force_eager"):
        assert not torch.compile(ask, backend="eager")()
    assert torch.compiler.disable(ask)()


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(2, 1)

    def forward(self, x, labels):
        steps = x.with_data(self.head(x.data))
        return {"loss": (masked_mean(steps)[:, 0] - labels).square().mean(), "steps": steps}


@pytest.mark.slow
def test_trainer_and_accelerate_move_gather_and_return_it(tmp_path):
    import transformers

    arguments = transformers.TrainingArguments(
        tmp_path, use_cpu=True, per_device_eval_batch_size=2, max_steps=2, save_strategy="no"
    )
    trainer = transformers.Trainer(Regressor(), arguments, PadCollator(), SAMPLES)
    assert trainer.train().global_step == 2
    assert trainer.predict(SAMPLES).predictions.lengths.tolist() == [1, 2, 3, 4, 5]
