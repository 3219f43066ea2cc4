"""Each private name of torch's that we use exists, and torch may drop any of them."""

import ctypes
import sys
from operator import attrgetter

import pytest
import torch
from recurrent import batch_of
from support import NO_JIT
from torch import nn
from torch.nn import functional

from seqbatch import run_rnn
from seqbatch._frameworks import torch as internals

HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")


@pytest.mark.parametrize(
    "name",
    [
        "_C._len_torch_dispatch_stack",
        "_C._are_functorch_transforms_active",
        "_C._has_storage",
        "_assert_async",
        "compiler._is_compiling_flag",
        "_disable_dynamo",
        "autograd.forward_ad._current_level",
        "Tensor._base",
        "Tensor._version",
        "UntypedStorage._new_shared",
        "nn.Module._load_from_state_dict",
        *(f"nn.modules.module._global_{kind}" for kind in HOOKS),
    ],
)
def test_torch_has_the_name(name):
    attrgetter(name)(torch)


@pytest.mark.parametrize("name", ["_buffers", "_parameters", *(f"_{kind}" for kind in HOOKS)])
def test_a_module_has_the_dict(name):
    assert isinstance(getattr(nn.Module(), name), dict)


def test_attributes_are_those_that_getattr_gives():
    layer = nn.Linear(2, 2)
    layer.register_buffer("scale", torch.ones(1))
    names = ["weight", "bias", "scale"]
    for hidden in ({}, {"weight": torch.ones(1)}):
        vars(layer).update(hidden)
        found = internals.attributes_of(layer, names)
        assert [*map(id, found)] == [id(getattr(layer, name)) for name in names]


def test_the_key_of_an_extra_state():
    class Stateful(nn.Module):
        def get_extra_state(self):
            return 1

    assert Stateful().state_dict() == {internals.EXTRA_STATE: 1}


def test_the_class_of_an_output_projection():
    assert type(nn.MultiheadAttention(1, 1).out_proj) is internals.OUTPUT_PROJECTION


def test_the_module_of_the_compiler():
    assert internals.is_compiled_module(torch.compile(nn.ReLU(), backend="eager"))
    assert "torch._dynamo" in sys.modules
    assert not internals.is_compiled_module(nn.ReLU())


@NO_JIT
@pytest.mark.filterwarnings("ignore")
def test_the_module_of_scripts_and_their_way_to_replace_a_layer():
    class Replaced(nn.ReLU):
        def __prepare_scriptable__(self):
            return nn.Tanh()

    scripted = torch.jit.script(Replaced())
    assert internals.is_compiled_module(scripted)
    assert scripted(-torch.ones(1)) < 0


@pytest.mark.filterwarnings("ignore")
def test_the_module_of_quantized_layers():
    layers = nn.Sequential(nn.LSTM(1, 1), nn.GRU(1, 1), nn.GRUCell(1, 1), nn.Linear(1, 1))
    quantized = torch.ao.quantization.quantize_dynamic(layers)
    assert [*map(internals.is_quantized_rnn, quantized)] == [True, True, False, False]


def test_the_modules_of_losses():
    class Own(nn.L1Loss):
        pass

    assert all(map(internals.is_torchs_loss, [nn.CTCLoss(), nn.NLLLoss(), functional.l1_loss]))
    assert not any(map(internals.is_torchs_loss, [Own(), nn.ReLU(), torch.dist, lambda: 0]))


def test_the_profilers_memory_events():
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        torch.empty(1000, dtype=torch.uint8)
    assert internals.memory_events(profile) == [1000, -1000]


def test_the_path_of_the_extension():
    ctypes.CDLL(internals.extension_path())


class Without:
    """A view of a module that lacks one name. torch itself still needs the real module."""

    def __init__(self, module, path):
        self.module = module
        self.name, _, self.rest = path.partition(".")

    def __getattr__(self, name):
        if name != self.name:
            return getattr(self.module, name)
        if not self.rest:
            raise AttributeError(f"no attribute {name!r}")
        return Without(getattr(self.module, name), self.rest)


@pytest.mark.parametrize(
    "name", ["_len_torch_dispatch_stack", "_are_functorch_transforms_active", "_has_storage"]
)
def test_without_a_name_of_torchs_there_is_one_warning_and_another_route(
    monkeypatch, recwarn, name
):
    monkeypatch.setattr(internals, "torch", Without(torch, f"_C.{name}"))
    rnn = nn.GRU(3, 4)
    batch = batch_of([5, 2])
    for _ in range(2):
        torch.testing.assert_close(run_rnn(rnn, batch), run_rnn(rnn, batch, route="packed"))
    [warning] = recwarn
    assert name in str(warning.message)
    assert torch.__version__ in str(warning.message)
    with pytest.raises(ValueError, match='route="native"'):
        run_rnn(rnn, batch, route="native")


def test_without_the_base_of_a_view_there_is_a_warning():
    with pytest.warns(UserWarning, match="_base"):
        assert internals.base_of(Without(torch.ones(2)[:], "_base")) is None


def test_a_check_that_a_graph_cannot_hold_is_not_skipped(monkeypatch):
    monkeypatch.setattr(internals, "torch", Without(torch, "_assert_async"))
    with pytest.raises(RuntimeError, match=r"inside a graph.*_assert_async"):
        internals.assert_in_graph(torch.tensor(False), "a row is too short")
