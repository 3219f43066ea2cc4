import copy
import random

import numpy as np
import pytest
import torch
import transformers
from torch import nn

from seqbatch import (
    PadCollator,
    check_padding,
    hf,
    last_step,
    masked_max,
    masked_mean,
    masked_softmax,
    run_layers,
    run_rnn,
)


class Model(nn.Module):
    """`step` turns the layer and a batch into a `Padded`, which `pool` makes one vector."""

    def __init__(self, layer, step, pool=masked_mean):
        super().__init__()
        self.first, self.layer, self.head = nn.Linear(8, 8), layer, nn.Linear(8, 3)
        self.step, self.pool, self.dropout = step, pool, nn.Dropout(0.5)

    def forward(self, batch):
        batch = batch.with_data(self.first(batch.data))
        return self.head(self.dropout(self.pool(self.step(self.layer, batch))))


def over_channels(layer, x):
    return x.with_data(layer(x.data.transpose(1, 2)).transpose(1, 2))


def by_run_layers(layer, x):
    return run_layers(layer, x.transpose(1, 2)).transpose(1, 2)


def recurrent(layer, x):
    return x.with_data(layer(x.data)[0])


def by_run_rnn(layer, x):
    return run_rnn(layer, x)[0]


def attend(masked):
    def step(layer, x):
        return x.with_data(layer(x.data, src_key_padding_mask=x.padding_mask if masked else None))

    return step


def attention_pool(x):
    return (masked_softmax(x.with_data(x.data[..., :1])).data * x.data).sum(dim=1)


def convolution():
    return nn.Sequential(
        nn.ReLU(), nn.Conv1d(8, 8, 5, padding=2), nn.AvgPool1d(3, 1, 1, True, False)
    )


def norm(kind):
    return lambda: nn.Sequential(kind(), nn.ReLU())


def transformer():
    return nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)


LEAKS = {  # the layer, its leaking and its repaired use, the module at fault, and the fix
    "convolution after a bias": (
        convolution,
        over_channels,
        by_run_layers,
        "layer.1",
        "run_layers",
    ),
    "batch norm": (
        norm(lambda: nn.BatchNorm1d(8)),
        over_channels,
        by_run_layers,
        "layer.0",
        "train",
    ),
    "group norm": (
        norm(lambda: nn.GroupNorm(2, 8)),
        over_channels,
        by_run_layers,
        "layer.0",
        "stat",
    ),
    "BiLSTM": (
        lambda: nn.LSTM(8, 4, bidirectional=True, batch_first=True),
        *(recurrent, by_run_rnn, "layer", "run_rnn"),
    ),
    "time first": (lambda: nn.LSTM(8, 8), recurrent, by_run_rnn, "layer", "time first"),
    "attention": (transformer, attend(False), attend(True), "layer.self_attn", "padding_mask"),
}


def samples(dtype=torch.float32):
    return [torch.randn(length, 8).to(dtype) for length in (12, 30, 5, 21)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize(
    ("make", "leaking", "repaired", "guilty", "fix"), LEAKS.values(), ids=LEAKS
)
def test_it_names_the_guilty_layer_and_passes_its_repair(
    make, leaking, repaired, guilty, fix, side, dtype
):
    options = {"samples": samples(dtype), "collate_fn": PadCollator(side=side)}
    report = check_padding(Model(make(), leaking).to(dtype), **options)
    assert (report.ok, report.module, report.difference > 0) == (False, guilty, True)
    assert fix in str(report)
    for pool in (masked_mean, masked_max, last_step, attention_pool):
        report = check_padding(Model(make(), repaired, pool).to(dtype), **options)
        assert (report.ok, report.module, "not checked" in str(report)) == (True, None, False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_mean_over_time_is_the_models_own_and_an_unused_state_is_no_leak(dtype):
    lstm = nn.LSTM(8, 8, batch_first=True)
    leaking = Model(lstm, recurrent, lambda x: x.data.mean(dim=1)).to(dtype)
    report = check_padding(leaking, samples(dtype))
    assert (report.module, "masked_mean" in str(report)) == ("", True)
    assert check_padding(Model(lstm, recurrent).to(dtype), samples(dtype)).ok


def test_the_difference_is_that_of_the_outputs():
    model, rows = Model(convolution(), over_channels).eval(), samples()
    alone = torch.cat([model(PadCollator()([row])) for row in rows])
    expected = (model(PadCollator()(rows)) - alone).abs().max().item()
    assert check_padding(model, rows).difference == pytest.approx(expected)


def test_it_leaves_the_model_and_the_random_state_as_they_were():
    def noisy(layer, x):
        noise = random.random() + np.random.random() + torch.rand(())  # noqa: NPY002
        return over_channels(layer, x.with_data(x.data + noise * layer.training))

    def state():
        numpy_state = np.random.get_state()[1:3]  # noqa: NPY002
        return str((random.getstate(), numpy_state, torch.get_rng_state().tolist()))

    model, rows = Model(nn.Sequential(nn.BatchNorm1d(8)), noisy), samples()
    model.head.eval()
    weights, before = copy.deepcopy(model.state_dict()), state()
    assert check_padding(model, rows).module == "layer.0"
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert (state(), model.training, model.head.training) == (before, True, False)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_the_report_says_where_it_cannot_widen_a_batch():
    lstm = nn.LSTM(8, 4, bidirectional=True)
    report = check_padding(lstm, samples(), collate_fn=PadCollator(output="packed"))
    assert (report.ok, report.complete, "cannot widen" in str(report)) == (False, False, True)
    time_first = PadCollator(output="tensor", batch_first=False)
    assert check_padding(lstm, samples(), collate_fn=time_first).module == ""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "guilty"), [("group", "conv_layers.0.layer_norm"), ("layer", None)]
)
def test_wav2vec2_leaks_through_its_group_norm_despite_its_mask(kind, guilty):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Wav2Vec2Config(conv_dim=[8] * 7, feat_extract_norm=kind, **sizes)
    model = transformers.Wav2Vec2ForCTC(config)
    clips = [torch.randn(size) for size in (9000, 5000, 4000)]
    report = check_padding(model, clips, forward=lambda x: model(x.data, x.mask.long()).logits)
    assert report.module == (guilty and f"wav2vec2.feature_extractor.{guilty}")
    assert "not checked" not in str(report)


@pytest.mark.slow
def test_a_transformers_output_and_collator_work_as_they_are():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 9}
    model, rows = transformers.BertModel(transformers.BertConfig(**sizes)), [[1, 2, 3, 4], [5, 6]]
    options = {"collate_fn": hf.TokenCollator(0)}
    assert check_padding(model, rows, forward=lambda batch: model(**batch), **options).ok
    report = check_padding(model, rows, forward=lambda batch: model(batch["input_ids"]), **options)
    assert report.module == "encoder.layer.0.attention.self"
    assert str(report).endswith("(batch['input_ids'], batch['attention_mask'].sum(1)))")


def test_a_check_that_could_not_fail_is_refused():
    model = Model(convolution(), over_channels)
    with pytest.raises(ValueError, match="different lengths"):
        check_padding(model, [torch.ones(3, 8)] * 2)
    with pytest.raises(ValueError, match="a row for each sample"):
        check_padding(model, samples(), forward=lambda batch: model(batch).mean())


@pytest.mark.parametrize(("sample", "kind"), [(lambda x: x, "Padded"), (lambda x: (x, 1), "tuple")])
def test_a_model_that_cannot_take_the_batch_is_told_of_forward(sample, kind):
    with pytest.raises(Exception, match=f"which is a {kind}. Pass forward="):
        check_padding(nn.Linear(8, 2), [*map(sample, samples())])
