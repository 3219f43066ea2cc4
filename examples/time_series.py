"""Predict an outcome for each patient from a long table of measurements with gaps.

    python examples/time_series.py

It makes its own tables: one with a row for each measurement, and one with a row for each patient.
"""

import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.utils.data import DataLoader

from seqbatch import (
    BucketSampler,
    PadCollator,
    Stack,
    UnbiasedLoss,
    last_step,
    map_batches,
    run_rnn,
)

VALUES = ["pulse", "temperature"]
STATIC = ["age"]


def make_tables(count=400):
    """Patients fall ill if they are old and their pulse is rising. The rows are in no order."""
    rng = np.random.default_rng(0)
    ids = pd.Index(rng.choice(100_000, count, replace=False), name="id")
    patients = pd.DataFrame({"age": rng.uniform(20, 90, count)}, index=ids)
    trend = rng.normal(size=count)
    patients["ill"] = trend + (patients["age"] - 55) / 20 > 0

    patient = np.repeat(np.arange(count), rng.integers(3, 40, count))
    hours = rng.uniform(0, 48, len(patient))
    table = pd.DataFrame(
        {
            "id": ids[patient],
            "time": pd.Timestamp("2025-01-01") + pd.to_timedelta(hours, unit="h"),
            "pulse": rng.normal(75 + trend[patient] * hours / 3, 3),
            "temperature": rng.normal(37, 0.4, len(patient)),
        }
    )
    table[VALUES] = table[VALUES].mask(rng.random((len(table), len(VALUES))) < 0.3)
    return table.sample(frac=1, random_state=0), patients


def standardised(columns, is_training):
    """By the training rows alone, so that nothing is learned from the test."""
    return (columns - columns[is_training].mean()) / columns[is_training].std()


def make_samples(table, patients, training_ids):
    """A dict from each id to its sample. A step has the values, which were seen, and a time gap."""
    table = table.sort_values(["id", "time"], ignore_index=True)
    values = standardised(table[VALUES], table["id"].isin(training_ids))
    filled = values.groupby(table["id"]).ffill().fillna(0)  # never from another id, or the future
    gap = table.groupby("id")["time"].diff().dt.total_seconds().fillna(0) / 3600
    steps = pd.concat([filled, values.notna(), np.log1p(gap)], axis=1).astype("float32")
    static = standardised(patients[STATIC], patients.index.isin(training_ids)).astype("float32")
    return {
        patient: {
            "steps": rows.to_numpy(),
            "static": static.loc[patient].to_numpy(),
            "ill": float(patients.at[patient, "ill"]),
        }
        for patient, rows in steps.groupby(table["id"])
    }


collate = PadCollator({"static": Stack()})  # which has one size, and is no sequence


class Model(nn.Module):
    def __init__(self, size=32):
        super().__init__()
        self.gru = nn.GRU(2 * len(VALUES) + 1, size)
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(size + len(STATIC), 1))

    def forward(self, batch):
        output, _ = run_rnn(self.gru, batch["steps"])
        return self.head(torch.cat([last_step(output), batch["static"]], dim=1))[:, 0]


def train(samples, epochs=10):
    sampler = BucketSampler.from_dataset(samples, max_tokens=400, key="steps")
    loader = DataLoader(samples, batch_sampler=sampler, collate_fn=collate)
    model = Model()
    # A batch holds many short series or a few long ones, and each patient should count the same.
    criterion = UnbiasedLoss(nn.BCEWithLogitsLoss())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(epochs):
        for batch in loader:
            optimizer.zero_grad()
            criterion(model(batch), batch["ill"]).backward()
            optimizer.step()
    return model.eval()


def predict(model, samples):
    """Each id's risk. `map_batches` keeps the order of the samples, and so that of their ids."""
    risks = map_batches(
        lambda batch: model(batch).sigmoid().tolist(),
        list(samples.values()),
        key="steps",
        collate_fn=collate,
    )
    return pd.Series(risks, index=list(samples), name="risk")


if __name__ == "__main__":
    torch.manual_seed(0)
    table, patients = make_tables()
    test = patients.sample(frac=0.25, random_state=0)
    training_ids = patients.index.difference(test.index)
    samples = make_samples(table, patients, training_ids)
    model = train([samples[patient] for patient in training_ids])
    test = test.join(predict(model, {patient: samples[patient] for patient in test.index}))
    print(test.head())
    print(f"accuracy {((test['risk'] > 0.5) == test['ill']).mean():.2f}")
