from pathlib import Path

import numpy as np
import pytest
import torch
import with_lightning
from frameworks.job_lightning import fit
from support import torchrun

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::lightning")]


def test_under_ddp_each_rank_keeps_its_own_mean_and_the_replicas_stay_equal():
    torchrun(2, Path(__file__).with_name("job_unbiased.py"))


class Validated(with_lightning.Module):
    def __init__(self):
        super().__init__()
        self.counts = []
        self.seen = []  # the scales

    def training_step(self, batch):
        loss = super().training_step(batch)
        self.counts.append(batch["steps"].lengths.sum().item())
        self.seen.append(self.criterion.scale)
        return loss

    def val_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(500, 4), 500)

    def validation_step(self, batch):
        assert self.criterion(0 * batch, batch) == 1


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
def test_under_lightning_the_mean_is_exact_across_validation_and_a_resume(tmp_path, precision):
    options = {"precision": precision, "accumulate_grad_batches": 2}
    whole = Validated()
    scales = fit(whole, tmp_path, every=4, **options)
    means = np.cumsum(whole.counts) / np.arange(1, 37)
    assert scales == pytest.approx(whole.counts / means)
    resumed = Validated()
    assert fit(resumed, tmp_path, resume=8, **options) == pytest.approx(scales[16:])
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict())
