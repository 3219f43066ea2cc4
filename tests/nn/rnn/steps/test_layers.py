import copy
import pickle
from functools import partial

import pytest
import torch
from decoders import WIDTH, Decoder, assert_as_torchs, batch
from hypothesis import given, settings
from hypothesis import strategies as st
from recurrent import as_tuple, batch_of, strided
from support import NO_EXPORT, NO_JIT
from torch import nn

from seqbatch import run_layers, speed_up_rnns
from seqbatch._nn.rnn.steps import launch

CELLS = [nn.LSTMCell, nn.GRUCell, nn.RNNCell, partial(nn.RNNCell, nonlinearity="relu")]
LAYERS = [nn.LSTM, partial(nn.GRU, batch_first=True), partial(nn.RNN, num_layers=2, dropout=0.5)]
SIZES = [16, 17, 32, 33, 47, 64, 65, 100, 129]  # around the width of each tile


@settings(max_examples=settings().max_examples // 3)
@given(
    st.sampled_from([nn.Linear, *CELLS, *LAYERS]),
    st.sampled_from([1, 13, *SIZES]),
    st.sampled_from(SIZES),
    st.integers(1, 19),
    st.booleans(),
    st.booleans(),
    st.sampled_from(["", "data", "weight", "weight_hh", "bias"]),
)
def test_a_loop_gives_torchs_results(
    kernel_calls, threads, guards, kind, inputs, units, rows, bias, has_gaps, frozen
):
    torch.manual_seed(0)
    layer = kind(inputs, units, bias=bias)
    for name, weight in layer.named_parameters():
        weight.requires_grad_(not (frozen and name.startswith(frozen)))
    time = [[1, rows], [rows, 1]][layer.batch_first] if isinstance(layer, nn.RNNBase) else [rows]

    def run(model):
        data = torch.randn(3, *time, inputs).requires_grad_(frozen != "data")
        state = None
        results = []
        for x in strided(data) if has_gaps else data:
            result = model[0](x) if kind is nn.Linear else model[0](x, state)
            state = result[1] if isinstance(layer, nn.RNNBase) else result
            results.append(as_tuple(result)[0])
        sum(part.sin().sum() for part in (*results, as_tuple(state)[-1])).backward()
        return results, state, data.grad

    is_first_by_torch = kind is nn.Linear and any(w.requires_grad for w in layer.parameters())
    kernel_calls.clear()
    assert_as_torchs(run, nn.ModuleList([layer, nn.RNNCell(1, 1)]))
    assert len(kernel_calls) == 3 * getattr(layer, "num_layers", 1) - is_first_by_torch
    assert guards()


@pytest.mark.usefixtures("needs_numba")
def test_only_a_large_layer_on_few_rows_takes_the_kernel():
    def takes_it(layer, *shape):
        speed_up_rnns(nn.ModuleList([layer, nn.RNNCell(1, 1)]))
        results = [layer(torch.zeros(shape)) for _ in range(2)]
        return type(results[1].grad_fn).__name__ == "_StepBackward"

    assert takes_it(nn.GRUCell(256, 256), 32, 256)
    assert takes_it(nn.Linear(1024, 1024), 1, 1024)
    assert not takes_it(nn.GRUCell(64, 64), 32, 64)
    assert not takes_it(nn.GRUCell(256, 256), 200, 256)
    assert not takes_it(nn.Linear(1024, 1024).requires_grad_(False), 1, 1024)


@pytest.mark.parametrize("shape", [(), (2, 1), (2, 3), (0,)])
def test_a_linear_layer_takes_any_axes(kernel_calls, shape):
    assert_as_torchs(
        lambda model: (
            model.head(model.head(torch.randn(*shape, WIDTH))).relu_().square().sum().backward()
        )
    )
    assert len(kernel_calls) == all(shape)


def test_a_linear_layer_that_is_called_once_in_each_batch_is_trained_by_torch(kernel_calls):
    head = speed_up_rnns(Decoder()).head
    head(batch())  # which has no backward pass
    for _ in range(3):
        loss = head(batch()).relu_().sum()
        loss.backward()
    assert not kernel_calls


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_through_data_counts_at_once(kernel_calls, mode):
    def run(model):
        results = []
        with mode():
            for _ in range(3):
                results += [model(batch()), *model.step(*batch(steps=2).unbind(1))]
                for weight in model.parameters():
                    weight.data.mul_(0.5)
        return results

    assert_as_torchs(run)
    assert len(kernel_calls) == 30


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_other_dtypes_and_autocast_go_to_torch(kernel_calls, dtype):
    assert_as_torchs(lambda model: model.to(dtype)(batch().to(dtype)).sum().backward())
    with torch.autocast("cpu"):
        assert_as_torchs(lambda model: model(batch()))
    assert not kernel_calls


def test_a_device_goes_to_torch(kernel_calls, accelerator):
    def run(model):
        model.to(accelerator)(batch().to(accelerator)).sum().backward()

    model = Decoder()
    model.cell = nn.RNNCell(WIDTH, WIDTH)  # the simulated device has no fused cell
    assert_as_torchs(run, model)
    assert not kernel_calls


def test_without_the_kernel_torch_runs(kernel_calls, monkeypatch):
    monkeypatch.setattr("seqbatch._kernels.host.why_no_numba", lambda: "needs Numba")
    assert_as_torchs(lambda model: model(batch()).sum().backward())
    assert not kernel_calls


@pytest.mark.usefixtures("kernel_calls")
@pytest.mark.parametrize(
    "call",
    [
        lambda model: model.cell(torch.ones(3, WIDTH + 1)),
        lambda model: model.cell(torch.ones(3, 1, WIDTH)),
        lambda model: model.cell(torch.ones(3, WIDTH), torch.ones(2, WIDTH)),
        lambda model: model.cell(torch.ones(3, WIDTH), torch.ones(3, WIDTH).double()),
        lambda model: model.eval().head(torch.ones(WIDTH, 2)),
        lambda model: model.double().eval().head(torch.ones(2, WIDTH)),
    ],
)
def test_a_mistake_gets_torchs_error(call):
    messages = []
    for model in (Decoder(), speed_up_rnns(Decoder())):
        with pytest.raises((RuntimeError, ValueError)) as error:
            call(model)
        messages.append(str(error.value))
    assert messages[0] == messages[1]


@pytest.mark.usefixtures("kernel_calls")
@pytest.mark.parametrize(
    "weight", [torch.ones(5, WIDTH), torch.eye(WIDTH, 40).T, torch.ones(WIDTH)]
)
def test_a_replaced_weight_is_used(weight):
    def run(model):
        model.head.weight = nn.Parameter(weight.clone())
        model.head.bias = None
        return model.eval().head(batch())

    assert_as_torchs(run)


@pytest.mark.usefixtures("kernel_calls")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "convert",
    [
        pytest.param(lambda model, _: torch.jit.script(model), marks=NO_JIT),
        pytest.param(lambda model, x: torch.jit.trace(model, x), marks=NO_JIT),
        pytest.param(lambda model, x: torch.export.export(model, (x,)).module(), marks=NO_EXPORT),
        pytest.param(
            lambda model, x: torch.export.export(model, (x,), strict=True).module(), marks=NO_EXPORT
        ),
        lambda model, _: torch.compile(model, backend="eager", fullgraph=True),
        lambda model, _: lambda x: torch.func.jvp(model, (x,), (x,))[0],
        lambda model, _: copy.deepcopy(model),
        lambda model, _: pickle.loads(pickle.dumps(model)),
    ],
    ids=["script", "trace", "export", "strict export", "compile", "jvp", "copy", "pickle"],
)
def test_torch_can_still_convert_a_decoder(convert):
    model = Decoder()
    other = batch(steps=2)
    expected = model(other)
    in_flight = speed_up_rnns(model)(other)
    torch.testing.assert_close(convert(model, batch(steps=2))(other), expected)
    torch.testing.assert_close(in_flight, expected)


class EachStep(Decoder):
    def forward(self, data):
        return self.head(data)


@pytest.mark.parametrize(
    ("kind", "route"), [(Decoder, "auto"), (Decoder, "rows"), (EachStep, "padded")]
)
def test_run_layers_gives_the_same(kernel_calls, kind, route):
    def run(model):
        result = run_layers(model, batch_of([4, 2, 5], WIDTH), route=route).data
        result.square().sum().backward()
        return result

    assert_as_torchs(run, kind())
    if route == "rows":
        assert len(kernel_calls) == 2 * 4 - 1  # the steps at which rows meet, but the head's first


def test_a_change_to_a_cell_compiles_the_kernel_again():
    assert "lstm.py" in [path.name for path in launch.KERNELS["LSTM"]._source_files()]
