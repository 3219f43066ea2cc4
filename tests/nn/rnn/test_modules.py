import copy
import io
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from recurrent import as_tuple, batch_of, cases, gradients
from support import FROZEN, NO_EXPORT, NO_JIT
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_sequence

from seqbatch import Padded, run_rnn, speed_up_rnns
from seqbatch._nn.rnn import dense
from seqbatch._nn.rnn.native import route as native


class Model(nn.Module):
    def __init__(self, kind=nn.LSTM):
        super().__init__()
        self.rnn, self.head = kind(3, 4, batch_first=True), nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.rnn(x)[0])


@pytest.fixture
def routes_taken(monkeypatch):
    taken = []
    for name, module, function in [("native", native, "run_in_order"), ("dense", dense, "run")]:
        run = getattr(module, function)
        monkeypatch.setattr(module, function, lambda *a, n=name, r=run: taken.append(n) or r(*a))
    return taken


@pytest.mark.filterwarnings("ignore:.*(projections|contiguous chunk)")
@settings(max_examples=settings().max_examples // 2)
@given(cases(), st.sampled_from(["tensor", "long tensor", "unbatched", "packed", "sorted"]))
def test_results_are_torchs(device, case, form):
    torch.manual_seed(0)
    theirs = case.module().to(device)
    ours, lengths = speed_up_rnns(copy.deepcopy(theirs)), [n + 1 for n in case.lengths]
    if form in ("packed", "sorted"):
        lengths = sorted(lengths)[::-1] if form == "sorted" else lengths
        rows = [torch.randn(length, case.inputs, device=device) for length in lengths]
        given_input = pack_sequence(rows, enforce_sorted=form == "sorted")
    else:
        steps, count = (9, 60) if form == "long tensor" else (lengths[0] * 2, len(lengths))
        shape = [steps] if form == "unbatched" else [steps, count][:: -1 if case.batch_first else 1]
        given_input = torch.randn(*shape, case.inputs, device=device)
    data = (given_input[0] if type(given_input) is PackedSequence else given_input).requires_grad_()
    state = [torch.randn_like(part).requires_grad_() for part in as_tuple(theirs(given_input)[1])]
    start = (tuple(state) if len(state) == 2 else state[0]) if case.given_state else None

    def run(rnn):
        output, final = rnn(given_input, hx=start)
        assert type(output) is type(given_input)
        parts = [output[0] if type(output) is PackedSequence else output, *as_tuple(final)]
        return output, final, gradients(parts, [data, *rnn.parameters(), *state])

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        torch.testing.assert_close(run(ours), run(theirs), atol=2e-4, rtol=1e-3)


def test_each_kind_of_input_takes_a_fast_route(routes_taken, request):
    rnn, batch = speed_up_rnns(nn.GRU(3, 4, batch_first=True)), batch_of([9, 20])
    rnn(batch)
    rnn(pack_sequence(batch.unbind(), enforce_sorted=False))
    assert rnn(batch.data)[0].stride() == nn.GRU(3, 4, batch_first=True)(batch.data)[0].stride()
    without = request.config.getoption("without_numba")
    assert routes_taken == (["dense"] * 2 if without else ["native"] * 3)


@pytest.mark.parametrize("batch_first", [True, False])
def test_a_padded_is_always_batch_first(batch_first):
    rnn, batch = nn.LSTM(3, 4, batch_first=batch_first), batch_of([3, 0, 5], side="left")
    expected = run_rnn(rnn, batch, route="packed")
    found = speed_up_rnns(rnn)(batch)
    assert type(found[0]) is Padded
    torch.testing.assert_close(found, expected)


def test_run_rnn_takes_a_sped_up_module_by_the_route_that_it_is_told(route, routes_taken):
    run_rnn(speed_up_rnns(nn.LSTM(3, 4)), batch_of([3, 5]), route=route)
    assert len(routes_taken) == (route != "packed")
    assert route in ("auto", "packed", *routes_taken)


def test_the_model_stays_what_it_was():
    model = Model()
    before, weights, text = model.state_dict(), [*model.parameters()], repr(model)
    assert speed_up_rnns(speed_up_rnns(model)) is model
    assert isinstance(model.rnn, nn.LSTM)
    assert all(one is other for one, other in zip(weights, model.parameters(), strict=True))
    assert (list(before), text) == (list(model.state_dict()), repr(model))
    assert type(speed_up_rnns(model, undo=True).rnn) is nn.LSTM


def test_hooks_fire_once():
    rnn, batch, calls = speed_up_rnns(nn.GRU(3, 4)), batch_of([9, 20]), []
    rnn.register_forward_pre_hook(lambda *_: calls.append("before"))
    rnn.register_forward_hook(lambda *_: calls.append("after"))
    for call in (rnn, lambda x: rnn(x.data), lambda x: run_rnn(rnn, x)):
        call(batch)
    assert calls == ["before", "after"] * 3


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm], ids=["hook", "class"]
)
@pytest.mark.parametrize("first", [True, False])
def test_reparametrized_weights_are_used(wrap, first):
    theirs, batch = nn.GRU(3, 4), batch_of([9, 20])
    ours = copy.deepcopy(theirs)
    speed_up_rnns(wrap(speed_up_rnns(ours) if first else ours, "weight_hh_l0"))
    with torch.no_grad():
        next(p for p in ours.parameters() if p.shape == (12, 1)).mul_(2)
        theirs.weight_hh_l0.mul_(2)
    torch.testing.assert_close(ours(batch), run_rnn(theirs, batch))
    assert speed_up_rnns(ours, undo=True).forward.__func__ is nn.GRU.forward


def test_copies_pickles_and_replicas_stay_fast_and_use_their_own_weights():
    rnn, other, batch, file = speed_up_rnns(nn.GRU(3, 4)), nn.GRU(3, 4), batch_of([3]), io.BytesIO()
    torch.save(rnn, file)
    file.seek(0)
    copies = [copy.deepcopy(rnn), pickle.loads(pickle.dumps(rnn))]
    for twin in [*copies, torch.load(file, weights_only=False)]:
        twin.load_state_dict(other.state_dict())
        torch.testing.assert_close(twin(batch), run_rnn(other, batch))
    replica = rnn._replicate_for_data_parallel()
    for name, weight in other.named_parameters():
        setattr(replica, name, weight * 1)
    torch.testing.assert_close(replica(batch), run_rnn(other, batch))


def test_a_saved_model_finds_its_classes():
    names = pickle.loads((FROZEN / "sped-up-classes.pickle").read_bytes())
    assert names == [type(speed_up_rnns(kind(1, 1))) for kind in (nn.LSTM, nn.GRU, nn.RNN)]


def test_subclasses_are_left_alone_and_that_is_said():
    class Own(nn.LSTM):
        pass

    with pytest.warns(UserWarning, match="changed nothing"):
        assert type(speed_up_rnns(Model(Own)).rnn) is Own
    with pytest.raises(TypeError, match=r"nn\.Module"):
        speed_up_rnns(Model)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize(
    "convert",
    [
        pytest.param(lambda model, _: torch.jit.script(model), marks=NO_JIT),
        pytest.param(lambda model, x: torch.jit.trace(model, x), marks=NO_JIT),
        pytest.param(lambda model, x: torch.export.export(model, (x,)).module(), marks=NO_EXPORT),
        lambda model, _: torch.compile(model, backend="aot_eager"),
    ],
    ids=["script", "trace", "export", "compile"],
)
def test_torch_can_still_convert_the_model(kind, convert):
    model, x, other = Model(kind), torch.randn(2, 9, 3), torch.randn(2, 9, 3)
    expected = model(other)
    torch.testing.assert_close(convert(speed_up_rnns(model), x)(other), expected)
    torch.testing.assert_close(model(other), expected)


@pytest.mark.filterwarnings("ignore")
def test_quantization_says_the_way_back():
    quantize, model = torch.ao.quantization.quantize_dynamic, speed_up_rnns(Model())
    with pytest.warns(UserWarning, match="undo=True"):
        quantize(model)
    assert "Quantized" in repr(quantize(speed_up_rnns(model, undo=True)).rnn)


@pytest.mark.parametrize("shape", [(2, 3, 3), (60, 9, 3)])
def test_cpu_autocast_gives_one_dtype_for_every_size(shape):
    rnn, x = speed_up_rnns(nn.LSTM(3, 4)), torch.randn(shape)
    expected = rnn(x)
    with torch.autocast("cpu"):
        torch.testing.assert_close(rnn(x), expected)


@pytest.mark.parametrize(
    "parts",
    [
        (torch.ones(5, 3), [2, 2]),
        (torch.ones(3, 3), [2, 2]),
        (torch.ones(3, 3), [1, 2]),
        (torch.ones(3, 3), [4, -1]),
        (torch.ones(3, 3), [3, 0]),
        (torch.ones(3, 3), [2**62] * 4 + [3]),
        (torch.ones(3, 3), [2.0, 1.0]),
        (torch.ones(3, 3), [[2, 1]]),
        (torch.ones(3, 2), [2, 1]),
        (torch.ones(3), [2, 1]),
        (torch.ones(3, 3).double(), [2, 1]),
        (torch.ones(3, 3), [2, 1], [0, 0], [0, 1]),
        (torch.ones(3, 3), [2, 1], [1, 0], [0, 1]),
        (torch.ones(3, 3), [2, 1], [0, 2], [0, 1]),
        (torch.ones(3, 3), [2, 1], [0], [0]),
    ],
)
def test_an_inconsistent_packed_sequence_is_refused(parts):
    packed = PackedSequence(parts[0], *map(torch.tensor, parts[1:]))
    with pytest.raises(ValueError, match=r"PackedSequence|data"):
        speed_up_rnns(nn.LSTM(3, 4))(packed)


def test_a_tensor_or_state_that_does_not_fit_is_refused():
    rnn, x = speed_up_rnns(nn.GRU(3, 4)), torch.ones(9, 2, 3)
    with pytest.raises(RuntimeError, match="input_size"):
        rnn(x[..., :2])
    with pytest.raises(ValueError, match=r"state must be h of shape \(1, 2, 4\)"):
        rnn(x, torch.ones(1, 9, 4))
    rnn.weight_hh_l0 = nn.Parameter(torch.ones(12, 5))
    with pytest.raises(ValueError, match="weight_hh_l0"):
        rnn(x)


def test_it_logs_what_it_changed_and_warns_of_what_it_skipped(caplog):
    class Tied(nn.LSTM):
        pass

    model = nn.ModuleDict({"encoder": Tied(3, 4), "decoder": nn.GRU(3, 4)})
    with caplog.at_level("INFO", "seqbatch"):
        with pytest.warns(UserWarning, match=r"skipped encoder \(Tied\)\. It sped up the others"):
            speed_up_rnns(model)
        speed_up_rnns(model, undo=True)
    assert caplog.messages == [
        "speed_up_rnns sped up decoder (GRU).",
        "speed_up_rnns restored decoder (GRU).",
    ]


def test_cells_and_the_large_linear_layers_beside_them_change_and_come_back():
    def names_of_changed(*layers):
        model = nn.ModuleList([*layers, nn.Linear(4, 4), nn.Linear(512, 2048)])
        classes = [type(module) for module in model.modules()]
        before = (list(model.state_dict()), repr(model))
        changed = [type(m) for m in speed_up_rnns(model).modules() if type(m) not in classes]
        assert before == (list(model.state_dict()), repr(model))
        assert [type(module) for module in speed_up_rnns(model, undo=True).modules()] == classes
        return [kind.__name__ for kind in changed]

    for kind in (nn.LSTMCell, nn.GRUCell, nn.RNNCell, nn.GRU):
        assert names_of_changed(kind(3, 4)) == [kind.__name__, "Linear"]
    assert names_of_changed(nn.GRU(3, 4, bidirectional=True)) == ["GRU"]
    assert names_of_changed(nn.GRU(3, 4), nn.TransformerEncoderLayer(512, 1)) == ["GRU", "Linear"]
