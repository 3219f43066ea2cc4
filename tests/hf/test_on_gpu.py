"""The trial and one step under Trainer, on CUDA."""

import copy

import pytest
from hf.one_step import SAMPLES, TASKS, arguments, error_after
from support import NO_GPU
from tiny import causal_model
from transformers import Trainer

from seqbatch import hf
from seqbatch._nn.precision import full_precision

pytestmark = [NO_GPU, pytest.mark.gpu, pytest.mark.filterwarnings("error::UserWarning:.*on_gpu")]


@pytest.mark.parametrize("task", TASKS)
def test_one_step_equals_that_on_one_padded_batch(tmp_path, task):
    model, samples, given, options = TASKS[task]()
    batch = given.get("data_collator", hf.TokenCollator(0))(samples)
    trainer = Trainer(model, arguments(tmp_path, use_cpu=False), train_dataset=samples, **given)
    twin = copy.deepcopy(model)
    hf.batch_by_length(trainer, 20, **options)
    with full_precision():
        assert error_after(trainer, twin, {name: one.cuda() for name, one in batch.items()}) < 1e-3


def test_half_precision_passes_the_trial_and_a_leak_does_not(tmp_path):
    def packed(family, attention):
        model = causal_model(family, attention).bfloat16()
        trainer = Trainer(model, arguments(tmp_path, use_cpu=False), train_dataset=SAMPLES)
        return hf.batch_by_length(trainer, 20, packed=True)

    assert packed("llama", "sdpa").train().global_step == 1
    with pytest.raises(ValueError, match="see each other"):
        packed("bloom", "eager")
