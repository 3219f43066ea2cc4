import copy
import pickle

import inference
import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tiny import bart, causal_model, token_samples, tokenizer, wav2vec2
from torch.nn.functional import cross_entropy

from seqbatch import Pad, Stack, hf
from seqbatch._hf.repairs import Repaired

pytestmark = pytest.mark.slow

SAMPLES = token_samples(5)


def alone(model):
    """Each sample's logits, and the loss summed over all."""
    rows = [torch.tensor(sample["input_ids"]) for sample in SAMPLES]
    logits = [model(row[None]).logits[0] for row in rows]
    losses = [
        cross_entropy(one[:-1], row[1:], reduction="sum")
        for one, row in zip(logits, rows, strict=True)
    ]
    return torch.cat(logits), sum(losses)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("family", ["gpt2", "llama", "mistral", "qwen2", "gpt_neox"])
@pytest.mark.parametrize("collator", [hf.TokenCollator(0, multiple_of=8), hf.FlatCollator()])
def test_a_batch_equals_each_sample_alone(collator, family, attention):
    model, batch = causal_model(family, attention), collator(SAMPLES)
    output = model(**batch)
    real = batch.get("attention_mask", torch.ones_like(batch["input_ids"])).bool()
    summed = output.loss * (batch["labels"][:, 1:] != -100).sum()
    torch.testing.assert_close((output.logits[real], summed), alone(model))


def test_a_cache_would_let_flat_samples_mix():
    model = causal_model()
    logits = model(**{**hf.FlatCollator()(SAMPLES), "use_cache": True}).logits[0]
    assert not torch.allclose(logits, alone(model)[0], atol=1e-4)


def test_flat_batches_match_those_of_transformers():
    theirs = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(SAMPLES)
    ours = hf.FlatCollator()([*SAMPLES, {"input_ids": [], "labels": []}])
    torch.testing.assert_close({name: ours[name] for name in theirs}, theirs)
    assert hf.FlatCollator()([[5, 6], [7]])["input_ids"].tolist() == [[5, 6, 7]]


def test_left_padding_generates_what_each_prompt_would():
    model, prompts = causal_model(), [[5, 6, 7, 8], [9]]
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    together = model.generate(**hf.TokenCollator(0, side="left")(prompts), **options)
    for row, prompt in zip(together, prompts, strict=True):
        assert torch.equal(row[-4:], model.generate(torch.tensor([prompt]), **options)[0, -4:])
    with pytest.warns(UserWarning, match="Left padding with labels"):
        hf.TokenCollator(0, side="left")(SAMPLES)


@pytest.mark.parametrize(
    ("name", "labels", "expected"),
    [
        ("labels", [[1, 2], [3]], [[1, 2], [3, -100]]),
        ("labels", [np.uint8([1]), np.uint8([2, 3, 4])], [[1, -100, -100], [2, 3, 4]]),
        ("label", [np.int32(1), np.int32(0)], [1, 0]),
        ("labels", [0.5, 1.5], [0.5, 1.5]),
        ("labels", [[1.0, 0.0, 1.0]] * 2, [[1.0, 0.0, 1.0]] * 2),
    ],
)
def test_labels_of_every_kind(name, labels, expected):
    rows = [
        {"input_ids": ids, "token_type_ids": [1] * len(ids), name: label}
        for ids, label in zip([[5, 9], [9]], labels, strict=True)
    ]
    batch = hf.TokenCollator(9)(rows)
    torch.testing.assert_close(batch["labels"], torch.tensor(expected))
    assert batch["input_ids"].tolist() == [[5, 9], [9, 9]]
    assert batch["attention_mask"].tolist() == batch["token_type_ids"].tolist() == [[1, 1], [1, 0]]


def test_inference_comes_back_unpadded_and_in_order():
    model, rows = causal_model(), [sample["input_ids"] for sample in SAMPLES]
    scores = inference.token_log_probabilities(model, rows, 0, max_tokens=14)
    assert [len(one) for one in scores] == [len(row) - 1 for row in rows]
    torch.testing.assert_close(-torch.cat(scores).sum(), alone(model)[1])


@pytest.mark.parametrize(
    ("collator", "sample", "message"),
    [
        (hf.TokenCollator(0), {"text": "a"}, "Tokenize the dataset"),
        (hf.TokenCollator(0), {"input_ids": [[1, 2]]}, "return_tensors"),
        (hf.TokenCollator(0), {"input_ids": [1, 2], "attention_mask": [1]}, "1 for 2 tokens"),
        (hf.TokenCollator(0, multiple_of=8), {"input_ids": [1, 2], "w": [0.5, None]}, "field 'w'"),
        (hf.FlatCollator(), {"input_ids": [1, 2], "labels": [1]}, "1 for 2 tokens"),
        (hf.FlatCollator(), {"input_ids": [1, 2], "labels": 1}, "Use TokenCollator"),
        (hf.FlatCollator(), {"input_ids": [1, 0], "attention_mask": [1, 0]}, "padded already"),
    ],
)
def test_samples_that_do_not_fit_are_explained(collator, sample, message):
    with pytest.raises(ValueError, match=message):
        collator([sample])


def test_a_missing_pad_id_is_explained():
    with pytest.raises(ValueError, match="eos_token_id"):
        hf.TokenCollator(None)(SAMPLES)


def rows(**columns):
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


IDS, CHOICES = [[5, 6, 7], [8], [9, 9]], [[[5, 6], [7]], [[8], [9, 9, 9]]]


@pytest.mark.parametrize("multiple", [None, 8])
@pytest.mark.parametrize(
    ("peer", "samples"),
    [
        ("WithPadding", rows(input_ids=IDS, token_type_ids=IDS, label=[1, 0, 1])),
        ("WithPadding", rows(input_ids=IDS, label=[[1.0, 0.0]] * 3)),
        ("ForSeq2Seq", rows(input_ids=IDS, labels=[[3], [4] * 5, [6, 2]])),
        ("ForTokenClassification", rows(input_ids=IDS, labels=IDS)),
        ("ForMultipleChoice", rows(input_ids=CHOICES, token_type_ids=CHOICES, label=[1, 0])),
    ],
)
def test_batches_equal_those_of_transformers(peer, samples, multiple):
    words, model = tokenizer(), {"model": bart()} if peer == "ForSeq2Seq" else {}
    words.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
    ours = hf.TokenCollator(0, multiple_of=multiple, **model)(samples)
    theirs = getattr(transformers, f"DataCollator{peer}")(
        words, pad_to_multiple_of=multiple, **model
    )
    torch.testing.assert_close(ours, dict(theirs(copy.deepcopy(samples))))


def test_every_kind_of_ids_and_labels_goes_by_its_name():
    samples = rows(chosen_ids=IDS, rejected_input_ids=IDS[::-1], rejected_labels=IDS[::-1])
    assert {name: row[1].tolist() for name, row in hf.TokenCollator(63)(samples).items()} == {
        **dict.fromkeys(("chosen_ids", "rejected_input_ids"), [8, 63, 63]),  # noqa: RUF024
        **dict.fromkeys(("chosen_attention_mask", "rejected_attention_mask"), [1, 0, 0]),  # noqa: RUF024
        "rejected_labels": [8, -100, -100],
    }


def shapes(batch):
    return {name: tuple(value.shape) for name, value in batch.items() if "mask" not in name}


def test_only_fields_of_tokens_are_rounded():
    samples = rows(
        input_ids=IDS, weights=IDS, pixel_values=[np.ones((3, 4, 4))] * 3, voice=[[1] * 5] * 3
    )
    found = shapes(hf.TokenCollator(0, multiple_of=8)(samples))
    assert [*found.values()] == [(3, 8), (3, 8), (3, 3, 4, 4), (3, 5)]


@pytest.mark.parametrize("name", ["labels", "voice"])
@pytest.mark.parametrize("options", [{"multiple_of": 8}, {"shapes": [(3, 8)]}])
def test_floats_that_may_or_may_not_follow_the_tokens_suit_both(name, options):
    doubtful = rows(input_ids=[[5, 6, 7]] * 3, **{name: [[1.0, 0.0, 1.0]] * 3})
    per_token = [[1.0] * len(ids) for ids in IDS]
    for values, rule, width in [([[1.0] * 3] * 3, Stack(), 3), (per_token, Pad(), 8)]:
        collator = hf.TokenCollator(0, **options)
        assert collator(rows(input_ids=IDS, **{name: values}))[name].shape == (3, width)
        with pytest.warns(UserWarning, match="keeps its own width.*fields="):
            assert shapes(collator(doubtful)) == {"input_ids": (3, 3), name: (3, 3)}
        told = hf.TokenCollator(0, fields={name: rule}, **options)
        assert shapes(told(doubtful)) == {"input_ids": (3, 8), name: (3, width)}


@pytest.mark.filterwarnings("error")
def test_other_fields_of_one_sample_leave_no_doubt():
    fields = {"attention_mask": [1.0, 1.0], "words": ["a", "b"], "word_ids": [0, 1]}
    batch = hf.TokenCollator(0, multiple_of=8)([{"input_ids": [5, 6], **fields}])
    assert [batch[name].shape for name in ("attention_mask", "word_ids")] == [(1, 8)] * 2


@pytest.mark.parametrize("frames", [5, 40, 80, 3000])
def test_features_get_their_mask_whatever_came_before(frames):
    collator = hf.TokenCollator()
    alike = rows(input_features=[np.ones((frames, 40))] * 2)
    before = collator(alike)
    collator(rows(input_features=[np.ones((3, 40)), np.ones((4, 40))]))
    torch.testing.assert_close(collator(alike), before)
    assert before["attention_mask"].shape == (2, frames)


@pytest.mark.parametrize("masks", [False, True])
@pytest.mark.parametrize("is_whole", [False, True])
def test_audio_is_padded_as_its_processor_would(tmp_path, masks, is_whole):
    extractor = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=masks, padding_value=1)
    (tmp_path / "vocab.json").write_text('{"<pad>": 0, "<unk>": 1, "|": 2}')
    letters = transformers.Wav2Vec2CTCTokenizer(tmp_path / "vocab.json")
    processor = transformers.Wav2Vec2Processor(extractor, letters) if is_whole else extractor
    clips = rows(input_values=[np.zeros(size, np.float32) for size in (3, 5)])
    ours = pickle.loads(pickle.dumps(hf.TokenCollator(processor)))(clips)
    theirs = dict(extractor.pad(clips, return_tensors="pt"))
    torch.testing.assert_close(ours, theirs, check_dtype=False)


@pytest.mark.parametrize(("norm", "masks"), [("group", False), ("layer", True)])
def test_without_a_processor_the_model_says_whether_audio_has_a_mask(norm, masks):
    batch = hf.TokenCollator(model=wav2vec2(norm))(rows(input_values=[[0.5], [0.5, 1.0]]))
    assert ("attention_mask" in batch) == masks


def test_whispers_processor_says_that_time_is_last():
    collator = hf.TokenCollator(transformers.WhisperFeatureExtractor(), multiple_of=64)
    batch = collator(rows(input_features=[np.ones((80, 100))] * 2))
    assert {name: value.shape for name, value in batch.items()} == {"input_features": (2, 80, 100)}


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("names", [["input_ids"], ["input_ids", "attention_mask"]])
def test_tokens_are_padded_as_their_tokenizer_would(side, names):
    words = tokenizer()
    words.pad_token = "63"
    words.padding_side = side
    words.model_input_names = names
    theirs = dict(words.pad(rows(input_ids=IDS), return_tensors="pt"))
    torch.testing.assert_close(hf.TokenCollator(words)(IDS), theirs)
    for_training = hf.TokenCollator(words)(rows(input_ids=IDS, labels=IDS))
    assert for_training["input_ids"][1].tolist() == [8, 63, 63]


def test_a_tokenizer_without_a_pad_token_pads_with_its_end_token():
    words = tokenizer()
    words.pad_token = None
    words.eos_token = "9"
    batch = hf.TokenCollator(words)(IDS)
    assert (batch["input_ids"][2].tolist(), batch["attention_mask"][2].sum()) == ([9, 9, 9], 2)


def test_audio_needs_no_pad_id_and_whispers_is_stacked():
    collator = hf.TokenCollator(multiple_of=16)
    for name, rest in [("input_values", ()), ("input_features", (160,))]:
        batch = collator(
            rows(**{name: [np.ones((size, *rest)) for size in (3, 5)]}, labels=IDS[:2])
        )
        assert (batch[name].shape, batch["attention_mask"].sum()) == ((2, 16, *rest), 8)
    batch = hf.TokenCollator(multiple_of=64)(rows(input_features=[np.ones((80, 3000))] * 2))
    assert {name: value.shape for name, value in batch.items()} == {"input_features": (2, 80, 3000)}


@pytest.mark.parametrize("collator", [hf.TokenCollator(0, multiple_of=8), hf.FlatCollator()])
def test_patches_are_joined(collator):
    patches, grids = [np.ones((4, 6)), np.ones((8, 6))], [[1, 2, 2], [[1, 2, 2]] * 2]
    samples = rows(input_ids=IDS[:2], pixel_values=patches, image_grid_thw=grids)
    batch = collator([*samples, {"input_ids": [1]}])
    assert (batch["pixel_values"].shape, batch["image_grid_thw"].tolist()) == (
        (12, 6),
        [[1, 2, 2]] * 3,
    )


@pytest.mark.parametrize("collator", [hf.TokenCollator(0), hf.FlatCollator()])
def test_mixed_dtypes_get_one_warning(collator, recwarn):
    samples = rows(input_ids=[[5], [6]], weights=[np.float32([0.5]), np.int64([1])])
    assert [collator(samples)["weights"].sum() for _ in range(3)] == [1.5] * 3
    assert len(recwarn) == 1


@pytest.mark.parametrize("marks", [{"position_ids": [0, 1, 0, 1]}, {"seq_lengths": [2, 2]}])
def test_a_flat_sample_may_hold_several_documents(marks):
    batch = hf.FlatCollator()([{"input_ids": [5, 6, 7, 8], **marks}])
    assert (batch["cu_seq_lens_q"].tolist(), "seq_lengths" in batch) == ([0, 2, 4], False)
    assert batch["labels"].tolist() == [[-100, 6, -100, 8]]


def test_flat_labels_follow_the_completion_mask_and_fields_override():
    sample = {"input_ids": [5, 6, 7], "completion_mask": [0, 0, 1], "voice": [1, 2]}
    batch = hf.FlatCollator(fields={"voice": Stack()})([sample])
    assert (batch["labels"].tolist(), batch["voice"].tolist()) == ([[-100, -100, 7]], [[1, 2]])


@given(st.lists(st.tuples(st.integers(1, 6), st.booleans()), min_size=1, max_size=5), st.booleans())
def test_plain_text_is_joined_as_if_each_sample_were_collated_first(rows, has_labels):
    samples = []
    for length, is_padded in rows:
        ids = list(range(1, 1 + length + is_padded))
        samples.append({"input_ids": ids, "attention_mask": [1] * length + [0] * is_padded})
        if has_labels:
            samples[-1]["labels"] = ids[::-1]
    padded = hf.TokenCollator(0, multiple_of=4)
    quick = Repaired(padded, joiner=hf.FlatCollator())(samples)
    slow = Repaired(lambda some: padded(some), joiner=hf.FlatCollator())(samples)
    torch.testing.assert_close(quick, slow)
