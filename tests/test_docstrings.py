"""`help`, an editor and the manual's reference all show what these tests hold true."""

import dataclasses
import inspect
import re
import typing

import pytest

import seqbatch
from seqbatch import BinPackSampler, BucketSampler, BucketStream, StepSampler, hf, plan_batches
from seqbatch._audio.options import FeatureOptions
from seqbatch._plan.options import PlanOptions
from seqbatch.audio import AudioDataset, mfcc

MODULES = (seqbatch, seqbatch.audio, seqbatch.bench, seqbatch.hf)
PUBLIC = {name: getattr(module, name) for module in MODULES for name in module.__all__}
MADE_BY_US = ("Result", "Row", "SeqbatchWarning")  # so their constructors are not for users


def members(kind):
    """Its public methods and properties, also those of our private base classes."""
    bases = [base for base in kind.__mro__ if base.__module__.startswith("seqbatch")]
    for name in sorted({name for base in bases for name in vars(base) if name[0] != "_"}):
        value = getattr(kind, name)
        if inspect.isroutine(value) or isinstance(value, property):
            yield name, value


MEMBERS = {
    f"{name}.{member}": value
    for name, kind in PUBLIC.items()
    if inspect.isclass(kind)
    for member, value in members(kind)
}
CALLED = {
    name: value
    for name, value in (PUBLIC | MEMBERS).items()
    if callable(value) and name not in MADE_BY_US
}


def described(value, section):
    """The names in that section of its docstring."""
    found = re.search(rf"^{section}:\n((?: .*\n?)+)", inspect.getdoc(value), re.MULTILINE)
    return re.findall(r"^    \*{0,2}(\w+): \S", found[1], re.MULTILINE) if found else []


def parameters(value):
    return [one for one in inspect.signature(value).parameters.values() if one.name != "self"]


def keywords(value):
    """The keys of the `TypedDict` in its `**options: Unpack[...]`."""
    last = parameters(value)[-1:]
    if not last or last[0].kind is not inspect.Parameter.VAR_KEYWORD:
        return set()
    if last[0].annotation is typing.Any:  # they are passed on to the user's own code
        return set()
    [typed_dict] = typing.get_args(last[0].annotation)
    return set(typed_dict.__annotations__)


def shared(value):
    """The arguments in a paragraph such as "`seed` and `cost` are as in `BucketSampler`."."""
    listing = r"\n\n((?:`\w+`,?\s|and\s)+)are\sas\sin\s`(\w+)`"
    found = re.search(listing, inspect.getdoc(value))
    if not found:
        return []
    names = re.findall(r"`(\w+)`", found[1])
    assert set(names) <= set(described(PUBLIC[found[2]], "Args"))
    return names


def left_to_others(value):
    """The keys of its `**options` that a class describes, which their own entry names."""
    if not keywords(value):
        return set()
    entry = rf"^    {parameters(value)[-1].name}: .*(\n {{8}}.*)*"
    text = re.search(entry, inspect.getdoc(value), re.MULTILINE)[0]
    classes = [PUBLIC[name] for name in re.findall(r"`(\w+)`", text) if name in PUBLIC]
    elsewhere = {name for kind in classes for name in described(kind, "Args") + shared(kind)}
    return keywords(value) & elsewhere


@pytest.mark.parametrize("name", CALLED)
def test_a_docstring_describes_each_argument_and_no_other(name):
    value = CALLED[name]
    arguments = {one.name for one in parameters(value)} | keywords(value)
    own = described(value, "Args") + shared(value)
    assert sorted([*own, *left_to_others(value) - set(own)]) == sorted(arguments)


@pytest.mark.parametrize("name", CALLED)
def test_each_argument_has_a_type(name):
    assert [one.name for one in parameters(CALLED[name]) if one.annotation is one.empty] == []


@pytest.mark.parametrize("name", ["Result", "Row"])
def test_a_result_describes_each_field(name):
    fields = [one.name for one in parameters(PUBLIC[name]) if one.name[0] != "_"]
    assert sorted(described(PUBLIC[name], "Attributes")) == sorted(fields)


@pytest.mark.parametrize("name", PUBLIC)
def test_the_source_of_a_public_name_can_be_read(name):
    assert re.search(rf"^(class|def) {name}\(", inspect.getsource(PUBLIC[name]), re.MULTILINE)


def test_every_member_has_a_docstring():
    assert [name for name, value in MEMBERS.items() if not inspect.getdoc(value)] == []


def test_every_public_name_has_an_example():
    names = PUBLIC.keys() - {"Result", "Row"}  # which `benchmark` shows
    assert [name for name in names if ">>>" not in PUBLIC[name].__doc__] == []


def names_of(value):
    return {one.name for one in parameters(value)}


@pytest.mark.parametrize("sampler", [BucketSampler, BinPackSampler])
def test_from_dataset_lists_the_options_that_its_sampler_takes(sampler):
    passed_on = names_of(sampler) - names_of(sampler.from_dataset) - {"lengths"}
    assert keywords(sampler.from_dataset) == passed_on


@pytest.mark.parametrize("value", [BucketSampler, BinPackSampler, StepSampler, plan_batches])
def test_a_signature_shows_the_planners_defaults(value):
    planners = {option.name: option.default for option in dataclasses.fields(PlanOptions)}
    planners["micro_batches"] = 1  # None stands for the other samplers
    for one in parameters(value):
        if one.name in planners and one.default is not one.empty:
            assert one.default == planners[one.name], one.name


def test_the_bucket_sampler_and_plan_batches_take_every_option_of_a_plan():
    assert names_of(BucketSampler) - names_of(PlanOptions) == {
        *("lengths", "weights", "keep_apart", "cost", "rank", "world_size")
    }
    assert names_of(PlanOptions) - names_of(BucketSampler) == {"micro_batches"}
    assert names_of(BucketSampler) == names_of(plan_batches) - {"epoch"}


def test_batch_by_length_lists_the_options_that_it_passes_on():
    its_own_job = {"lengths", "source", "key", "axis", "max_tokens", "rank", "world_size"}
    passed_on = (names_of(BucketSampler) | names_of(BucketStream)) - its_own_job
    assert keywords(hf.batch_by_length) == passed_on


def test_a_dataset_and_mfcc_list_the_options_of_the_features():
    assert keywords(AudioDataset) == names_of(FeatureOptions)
    assert keywords(mfcc) | {"dtype"} == names_of(FeatureOptions)
