"""The names and rules of `Trainer`'s evaluation that we rely on."""

import pytest
from hf.one_step import SAMPLES, arguments, gpt2
from transformers import Trainer

from seqbatch import hf
from seqbatch._frameworks.transformers import Overrides
from seqbatch._frameworks.transformers_evaluation import taking_results, wrap_evaluation

pytestmark = pytest.mark.slow


@pytest.fixture
def trainer(tmp_path):
    return Trainer(gpt2(), arguments(tmp_path), hf.TokenCollator(0), SAMPLES, SAMPLES)


def test_evaluate_and_predict_hand_their_loader_to_the_loop(trainer):
    def make(inner, *given):
        made.append(inner(*given))
        return made[-1]

    def loop(inner, loader, **options):
        looped.append(loader)
        return inner(loader, **options)

    made = []
    looped = []
    wrap_evaluation(trainer, Overrides(trainer), make, loop)
    trainer.evaluate()
    trainer.predict(SAMPLES)
    assert len(made) == 2
    assert looped == made == [made[0], trainer.callback_handler.eval_dataloader]


def test_a_loop_that_gets_no_results_gathers_none(trainer):
    trainer.args.include_for_metrics = ["inputs"]
    trainer.gather_function = trainer.compute_metrics = pytest.fail
    with taking_results(trainer, None, lambda *_, **__: (None, None, None)):
        output = trainer.evaluation_loop(trainer.get_eval_dataloader(), "Evaluation")
    assert (output.predictions, "eval_loss" in output.metrics) == (None, False)
