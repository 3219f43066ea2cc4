"""`map_batches` on what the models of transformers give: caches, and generated sequences."""

import generate
import pytest
import torch
import transformers
from tiny import causal_model, tokenizer

from seqbatch import Padded, hf, map_batches

pytestmark = pytest.mark.slow

PROMPTS = [" ".join(map(str, range(2 + n, 3 + n + 3 * n % 5))) for n in range(7)]
TOKENS = tokenizer()(PROMPTS)["input_ids"]


def gpt2():
    return causal_model(initializer_range=1.0)


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    ids = {"vocab_size": 64, "decoder_start_token_id": 0, "eos_token_id": 0}
    torch.manual_seed(0)
    config = transformers.T5Config(initializer_factor=5.0, **sizes, **ids)
    return transformers.T5ForConditionalGeneration(config).eval()


@pytest.mark.parametrize("make", [gpt2, t5])
def test_the_example_gives_each_prompt_its_own_continuation(make):
    model = make()
    words = tokenizer()
    alone = []
    for tokens in TOKENS:
        [output] = model.generate(torch.tensor([tokens]), max_new_tokens=4)
        start = 1 if make is t5 else len(tokens)
        alone.append(words.decode(output[start:], skip_special_tokens=True))
    assert len(set(alone)) > 3
    assert generate.continuations(model, words, PROMPTS, 3, max_new_tokens=4) == alone


@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.parametrize("make", [gpt2, t5])
def test_each_prompt_gets_all_its_sequences(make, as_dict):
    def search(batch):
        options = {"num_beams": 3, "num_return_sequences": 2, "return_dict_in_generate": as_dict}
        return model.generate(**batch, max_new_tokens=3, min_new_tokens=3, **options)

    model = make()
    collator = hf.TokenCollator(0, side="right" if make is t5 else "left")
    found = map_batches(search, TOKENS, batch_size=3, collate_fn=collator)
    for ours, tokens in zip(found, TOKENS, strict=True):
        pair = [one.sequences if as_dict else one for one in (ours, search(collator([tokens])))]
        assert torch.equal(pair[0][:, -3:], pair[1][:, -3:])


@pytest.mark.parametrize("family", ["gpt2", "mamba"])
def test_a_causal_models_output_comes_without_its_cache(family):
    model = causal_model(family, "eager")
    found = map_batches(lambda batch: model(**batch), TOKENS, collate_fn=hf.TokenCollator(0))
    for ours, tokens in zip(found, TOKENS, strict=True):
        alone = model(torch.tensor([tokens]))
        torch.testing.assert_close(ours.logits[: len(tokens)], alone.logits[0])
        assert [ours[name] is None for name in alone] == [False, True]


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_that_is_built_from_the_mask_loses_its_padding(side):
    def tokens_of(batch):
        mask = batch["attention_mask"]
        return Padded(batch["input_ids"], mask.sum(dim=1), mask.bool())

    found = map_batches(tokens_of, TOKENS, collate_fn=hf.TokenCollator(0, side=side))
    assert [one.tolist() for one in found] == TOKENS
