"""Train with CTC behind a strided convolution, which changes every sequence's length.

python examples/ctc.py
"""

import torch
from torch import nn
from torch.utils.data import DataLoader

from seqbatch import BucketSampler, PadCollator, UnbiasedLoss, run_layers, run_rnn

SYMBOLS = 5  # 0 is CTC's blank


class Recogniser(nn.Module):
    def __init__(self):
        super().__init__()
        self.front = nn.Sequential(nn.Conv1d(SYMBOLS, 32, 3, stride=2, padding=1), nn.ReLU())
        self.lstm = nn.LSTM(32, 32, bidirectional=True)
        self.head = nn.Linear(64, SYMBOLS)

    def forward(self, frames):
        shorter = run_layers(self.front, frames.transpose(1, 2))  # with the new lengths
        output, _ = run_rnn(self.lstm, shorter.transpose(1, 2))
        return output.with_data(self.head(output.data).log_softmax(dim=-1))


def utterance(count):
    """`count` symbols, each held for one frame and followed by three of silence but the last."""
    symbols = torch.randint(1, SYMBOLS, (count,))
    frames = torch.zeros(4 * count - 3, dtype=torch.int64)
    frames[::4] = symbols
    return nn.functional.one_hot(frames, SYMBOLS) + 0.1 * torch.randn(len(frames), SYMBOLS), symbols


if __name__ == "__main__":
    torch.manual_seed(0)
    dataset = [utterance(1 + number % 11) for number in range(440)]  # 1 to 41 frames
    sampler = BucketSampler.from_dataset(dataset, batch_size=16)
    loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=PadCollator())
    model = Recogniser()
    criterion = UnbiasedLoss(nn.CTCLoss())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for epoch in range(5):
        for frames, symbols in loader:
            loss = criterion(model(frames), symbols)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item() / criterion.scale:.4f}")
