"""Blocks as users write them, each with four channels or features in and out."""

import math

import torch
from support import TAKES_WIDTH_AS_NUMBER
from torch import nn
from torch.nn import functional


class Block(nn.Module):
    """`function(self, x)` is its code, and the keywords are its submodules and parameters."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x, *args, **kwargs):
        return self.function(self, x, *args, **kwargs)


def convolution(outputs=4, stride=1):
    return nn.Conv1d(4, outputs, 3, stride, padding=1)


def encoder(batch_first=True, norm_first=False, norm=None, dropout=0.0, **options):
    layer = nn.TransformerEncoderLayer(
        4, 2, 8, dropout, batch_first=batch_first, norm_first=norm_first, **options
    )
    return nn.TransformerEncoder(layer, 2, norm, enable_nested_tensor=False)


class Residual(nn.Module):
    def __init__(self, stride=1):
        super().__init__()
        self.main = nn.Sequential(convolution(stride=stride), nn.ReLU(inplace=True), convolution())
        self.shortcut = nn.Conv1d(4, 4, 1, stride) if stride > 1 else None

    def forward(self, x, scale=None):
        out = self.main(x)
        out += x if self.shortcut is None else self.shortcut(x)
        return functional.relu(out if scale is None else out * scale)


class CausalConvolution(nn.Conv1d):
    def forward(self, x):
        return super().forward(functional.pad(x, (self.dilation[0] * 2, 0)))


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(context, gradient):
        [x] = context.saved_tensors
        return gradient * x.sigmoid() * (1 + x * (1 - x.sigmoid()))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x

    @staticmethod
    def backward(context, gradient):
        return -gradient


def gated(self, x):
    filters, gates = self.wide(x).chunk(2, dim=1)
    return self.out(torch.cat([torch.tanh(filters) * torch.sigmoid(gates), x], 1)[:, 2:6])


def conv_next(self, x):
    steps = self.norm(self.depthwise(x).permute(0, 2, 1))
    return x + (self.gamma * functional.gelu(self.linear(steps))).transpose(1, 2)


def singular(self, x):
    x = self.first(x.abs().log() / x.square().sum(dim=1, keepdim=True).sqrt())
    x /= 1 + x.sigmoid() ** 2
    return self.second(functional.normalize(x))


def through_a_view(self, x):
    x[:, :2] += 1
    x[:, 3] = 0.5
    return self.layer(x)


def subsampling(self, x):
    planes = self.planar(x.unsqueeze(1))
    rows, channels, steps, size = planes.size()
    return self.out(planes.transpose(1, 2).contiguous().view(rows, steps, channels * size))


def recurrent(self, x):
    output, (h, _) = self.lstm(x.transpose(0, 1))
    return x + self.gru(output.transpose(0, 1), h[-1:] @ self.matrix)[0]


def positional(self, x):
    assert x.size(1) <= 50
    if TAKES_WIDTH_AS_NUMBER:
        places = self.places(torch.arange(x.size(1), device=x.device))
    else:
        places = self.places(torch.arange(50, device=x.device)[: x.size(1)])
    return self.encoder(x * math.sqrt(x.shape[-1]) + self.table[:, : x.size(1)] + places)


def attending(self, x):
    x = x + self.attention(x, x, x)[0]
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1) @ self.matrix


def chomped(self, x):
    steps = self.first(x)[:, :, :-2].contiguous().relu_()
    return x + self.second(steps)[..., : x.size(2)]


def excited(self, x):
    steps = self.norm(self.layer(x))
    rows, channels, _ = steps.size()
    gates = self.gate(self.pool(steps).view(rows, channels)).sigmoid().view(rows, channels, 1)
    return x + steps * gates.expand_as(steps)


def standardised(self, x):
    weights = self.layer(x).softmax(dim=-1)
    centred = x - (weights * x).sum(dim=-1, keepdim=True)
    return centred / (x.var(-1, unbiased=False, keepdim=True) + x.amax((1, 2), True) ** 2 + 1)


def by_dot_product(self, x):
    rows, steps, _ = x.shape
    query, key, value = self.project(x).view(rows, steps, 3, 2, 2).permute(2, 0, 3, 1, 4)
    attended = functional.scaled_dot_product_attention(query, key, value, is_causal=self.causal)
    return attended.transpose(1, 2).reshape(rows, steps, 4)


def vocoder():
    return nn.Sequential(
        nn.ConvTranspose1d(4, 4, 8, 4, padding=2), nn.LeakyReLU(), Residual(), nn.Tanh()
    )


def weights(*shape):
    return nn.Parameter(torch.randn(shape))


OVER_CHANNELS = {
    "wrapper": lambda: Block(lambda self, x: self.layer(x), layer=convolution()),
    "residual": Residual,
    "strided residual": lambda: Residual(2),
    "causal subclass": lambda: CausalConvolution(4, 4, 3, dilation=2),
    "constant pad": lambda: nn.Sequential(nn.ConstantPad1d((2, 1), 0.5), convolution()),
    "gated": lambda: Block(gated, wide=convolution(8), out=convolution()),
    "ConvNeXt": lambda: Block(
        conv_next,
        depthwise=nn.Conv1d(4, 4, 5, padding=2, groups=4),
        norm=nn.LayerNorm(4),
        linear=nn.Linear(4, 4),
        gamma=weights(4),
    ),
    "singular": lambda: Block(singular, first=convolution(), second=convolution()),
    "view in place": lambda: Block(through_a_view, layer=convolution()),
    "temporal convolutions": lambda: Block(
        chomped, first=nn.Conv1d(4, 4, 3, padding=2), second=nn.Conv1d(4, 4, 3, 1, 4, dilation=2)
    ),
    "vocoder": vocoder,
    "own Functions": lambda: Block(
        lambda self, x: self.layer(Reversed.apply(Swish.apply(x + 1))), layer=convolution()
    ),
}
OVER_FEATURES = {
    "subsampling": lambda: Block(subsampling, planar=nn.Conv2d(1, 2, 3, 2, 1), out=nn.Linear(4, 4)),
    "recurrent": lambda: Block(
        recurrent,
        lstm=nn.LSTM(4, 2, bidirectional=True),
        gru=nn.GRU(4, 4, batch_first=True),
        matrix=weights(2, 4),
    ),
    "positional": lambda: Block(
        positional, places=nn.Embedding(50, 4), table=weights(1, 50, 4), encoder=encoder()
    ),
    "dot product": lambda: Block(by_dot_product, project=nn.Linear(4, 12), causal=False),
    "causal dot product": lambda: Block(by_dot_product, project=nn.Linear(4, 12), causal=True),
    "attending": lambda: Block(
        attending, attention=nn.MultiheadAttention(4, 2, batch_first=True), matrix=weights(4, 4)
    ),
}
# These have no value for an empty row.
OVER_TIME = {
    "squeeze and excite": lambda: Block(
        excited,
        layer=convolution(),
        norm=nn.BatchNorm1d(4),
        pool=nn.AdaptiveAvgPool1d(1),
        gate=nn.Linear(4, 4),
    ),
    "standardised": lambda: Block(standardised, layer=convolution()),
    "classifier": lambda: Block(
        lambda self, x: self.head(self.layers(x).mean(dim=2)),
        layers=nn.Sequential(convolution(), nn.ReLU(), convolution()),
        head=nn.Linear(4, 2),
    ),
    "last step": lambda: Block(lambda self, x: self.layer(x)[:, :, -1], layer=convolution()),
}
