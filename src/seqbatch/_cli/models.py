"""The small models that `seqbatch bench` trains, to reconstruct whatever sequences it is given."""

from typing import Any

import torch
from torch import Tensor, nn

from seqbatch._batch.padded.padded import Padded, time_first
from seqbatch._nn.losses.masked import masked_loss
from seqbatch._nn.rnn.choose import NOT_NATIVE
from seqbatch._nn.rnn.run import run_padded

DESCRIPTIONS = {
    "lstm": "a BiLSTM(64)",
    "gru": "a BiGRU(64)",
    "transformer": "a 2-layer Transformer(64)",
}
_WIDTH = 64


class _Model(nn.Module):
    def __init__(self, kind: str, features: int, route: str) -> None:
        super().__init__()
        self.route = route
        self.body: nn.Module
        if kind == "transformer":
            layer = nn.TransformerEncoderLayer(_WIDTH, 4, 2 * _WIDTH, dropout=0, batch_first=True)
            self.embed = nn.Linear(features, _WIDTH)
            self.body = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        else:
            self.body = (nn.LSTM if kind == "lstm" else nn.GRU)(
                features, _WIDTH, bidirectional=True
            )
        self.head = nn.Linear(_WIDTH * (1 if kind == "transformer" else 2), features)

    def forward(self, batch: Padded) -> Tensor:
        if isinstance(self.body, nn.RNNBase):
            hidden = run_padded(self.body, batch, None, self.route, True)[0].data
        else:
            ignored = batch.padding_mask
            ignored[:, 0] = False  # attention over an empty row is NaN
            hidden = self.body(self.embed(batch.data), src_key_padding_mask=ignored)
        output: Tensor = self.head(hidden)
        return output


class Training:
    """A training step on a `Padded` or a tuple of them, with one model for each."""

    def __init__(self, kind: str, device: torch.device, route: str | None = None) -> None:
        # It stands in for the user's model, which pays for padding. The native route does not.
        self._kind = kind
        self._device = device
        self._route = route or NOT_NATIVE
        self._models: dict[int, tuple[_Model, torch.optim.Optimizer]] = {}

    def __call__(self, batch: Any) -> None:
        for place, field in enumerate([batch] if isinstance(batch, Padded) else batch):
            if field.lengths.any():
                self._train(place, field.to(self._device))

    def _train(self, place: int, field: Padded) -> None:
        data, mask = time_first(field, "seqbatch bench")
        # Bounded, so that raw features or token ids cannot make the weights diverge.
        inputs = Padded(data.reshape(*mask.shape, -1).float().tanh(), field.lengths, mask)
        if place not in self._models:
            model = _Model(self._kind, inputs.data.shape[2], self._route).to(self._device)
            self._models[place] = model, torch.optim.Adam(model.parameters())
        model, optimizer = self._models[place]
        optimizer.zero_grad()
        masked_loss(nn.functional.mse_loss, model(inputs), inputs).backward()
        optimizer.step()
