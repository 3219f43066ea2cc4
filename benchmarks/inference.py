"""`run_rnn` in inference beside ONNX Runtime, and what the smallest call costs."""

from functools import partial

import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

from benchmarks.harness import matrix_rate, publish, race
from benchmarks.recurrent import KINDS, build, describe, multiply_adds
from seqbatch import run_rnn
from seqbatch._nn.rnn.native import route as native

# Rows, their shortest and longest, and the module's inputs and width. All are bidirectional.
CASES = [
    (128, 440, 1219, 13, 13),
    (32, 40, 46, 13, 64),
    (32, 4, 40, 100, 128),
    (16, 180, 200, 80, 256),
    (1, 200, 200, 80, 256),
]
ONNX_GATES = {"LSTM": [0, 3, 1, 2], "GRU": [1, 0, 2]}  # torch's gates, in ONNX's order


def onnx_weights(rnn):
    gates = ONNX_GATES[rnn.mode]

    def stacked(name):
        both = torch.stack([getattr(rnn, f"{name}_l0{suffix}") for suffix in ("", "_reverse")])
        return both.unflatten(1, (len(gates), -1))[:, gates].flatten(1, 2)

    biases = torch.cat([stacked("bias_ih"), stacked("bias_hh")], dim=1)
    weights = {"W": stacked("weight_ih"), "R": stacked("weight_hh"), "B": biases}
    return [numpy_helper.from_array(value.numpy(), name) for name, value in weights.items()]


def onnx_session(rnn):
    """The bare operator, whose weights are constants that the session rearranges only once."""
    outputs = ["output", "h", "c"] if rnn.mode == "LSTM" else ["output", "h"]
    node = helper.make_node(
        rnn.mode,
        ["data", "W", "R", "B", "lengths"],
        outputs,
        hidden_size=rnn.hidden_size,
        direction="bidirectional",
        **({"linear_before_reset": 1} if rnn.mode == "GRU" else {}),
    )
    inputs = {"data": TensorProto.FLOAT, "lengths": TensorProto.INT32}
    graph = helper.make_graph(
        [node],
        rnn.mode,
        [helper.make_tensor_value_info(name, kind, None) for name, kind in inputs.items()],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        onnx_weights(rnn),
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def contenders(rnn, batch):
    """Our call and ONNX Runtime's, which must agree. Each gets the data in its own layout."""
    feed = {
        "data": batch.data.transpose(0, 1).contiguous().numpy(),
        "lengths": batch.lengths.int().numpy(),
    }
    ours = partial(run_rnn, rnn, batch)
    theirs = partial(onnx_session(rnn).run, None, feed)
    output, state = ours()
    expected, *expected_state = map(torch.from_numpy, theirs())
    torch.testing.assert_close(
        [output.data, *(state if rnn.mode == "LSTM" else [state])],
        [expected.permute(2, 0, 1, 3).flatten(2), *expected_state],
        atol=1e-5,
        rtol=1e-4,
    )
    return ours, theirs


def compare(kind, case):
    """Our seconds, ONNX Runtime's, and the multiply-adds."""
    rnn, batch = build(kind, *case, 1, 2)
    small = batch.data.numel() < 200_000
    ours, theirs = contenders(rnn, batch)

    def with_new_lengths():
        native._order.cache_clear()
        ours()

    times = race(with_new_lengths, theirs, rounds=60 if small else 10, calls=3 if small else 1)
    return *times, multiply_adds(rnn, batch, training=False)


def beside_onnx_runtime():
    results = {}
    rate = 0
    for case in CASES:
        results[case] = [compare(kind, case) for kind in KINDS]
        rate = max(rate, matrix_rate())

    def cell(ours, theirs, work):
        shares = f"{work / ours / rate:.0%} against {work / theirs / rate:.0%}"
        return f"{theirs / ours:.2f}× ({ours * 1e3:.3g} ms, {shares})"

    table = [[*describe(*case, 1, 1), *(cell(*one) for one in results[case])] for case in CASES]
    publish("onnx-runtime", ["rows and steps", "module", "LSTM", "GRU"], table)


def one_step():
    table = []
    for kind, width in [(nn.LSTM, 64), (nn.GRU, 64), (nn.LSTM, 512), (nn.GRU, 512)]:
        rnn, batch = build(kind, 1, 1, 1, width, width, 1, 2)
        torchs = partial(rnn, batch.data)
        times = race(*contenders(rnn, batch), torchs, rounds=20, calls=10_000 // width)
        table.append([f"{kind.__name__}, {width} → {width}", *(f"{t * 1e3:.3f} ms" for t in times)])
    publish("one-step", ["module", "`run_rnn`", "ONNX Runtime", "torch's module"], table)


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    with torch.no_grad():
        beside_onnx_runtime()
        one_step()
