"""Train an LSTM to clean up MFCCs, on (corrupted, clean) pairs of 440 to 1219 frames.

    python examples/denoise.py [CORRUPTED_FOLDER CLEAN_FOLDER]

Without folders, it makes its own recordings.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import soundfile
import torch
from torch import nn
from torch.utils.data import DataLoader, default_collate

from seqbatch import BucketSampler, PadCollator, UnbiasedLoss, run_rnn
from seqbatch.audio import MFCCDataset


def record(folder, count, rate=8000):
    """Write pairs of a hummed tune, with and without noise."""
    rng = np.random.default_rng(0)
    for kind in ("corrupted", "clean"):
        (folder / kind).mkdir()
    for number, frames in enumerate([1219, 440, *rng.integers(440, 1220, count - 2)]):
        size = 200 + 80 * (frames - 1)
        pitch = np.repeat(rng.uniform(100, 400, size // 2000 + 1), 2000)[:size]
        clean = 0.5 * (np.cumsum(pitch / rate) % 1 - 0.5)
        soundfile.write(folder / "clean" / f"{number:03}.wav", clean, rate)
        noisy = clean + rng.normal(0, 0.05, size)
        soundfile.write(folder / "corrupted" / f"{number:03}.wav", noisy, rate)
    return folder / "corrupted", folder / "clean"


def train(dataset, epochs):
    sampler = BucketSampler.from_dataset(dataset, batch_size=128)
    loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=PadCollator())
    lstm = nn.LSTM(13, 13, batch_first=True)
    criterion = UnbiasedLoss(nn.MSELoss())
    optimizer = torch.optim.Adam(lstm.parameters(), lr=0.02)
    for epoch in range(epochs):
        losses = []
        for noisy, clean in loader:
            # An LSTM's output lies within ±1, so the features are scaled to about that.
            noisy, clean = (part.with_data(part.data / 30) for part in (noisy, clean))
            output, _ = run_rnn(lstm, noisy)
            loss = criterion(output, clean)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item() / criterion.scale)  # the plain mean
        print(f"epoch {epoch}: loss {np.mean(losses):.4f}, padding {sampler.plan().padding:.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", help="the corrupted and the clean recordings")
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        corrupted, clean = args.folders or record(Path(scratch), 384)
        dataset = MFCCDataset(corrupted, targets=clean, cache=Path(scratch) / "features")
        try:
            default_collate([dataset[0], dataset[1]])
        except RuntimeError as error:
            print(f"torch's default collate fails: {error}")
        train(dataset, args.epochs)
