"""Whole training jobs as people write them, beside the same on seqbatch, on default threads.

python -m benchmarks.jobs [--device cuda] [WORD ...]

With words, only the jobs that have one in their name are run, and the docs stay as they are.
"""

import argparse
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import median
from unittest import mock

import torch
from torch import nn

from benchmarks import speech_jobs, text_jobs
from benchmarks.decoders import multiply_adds
from benchmarks.harness import matrix_rate, publish, race
from seqbatch import Padded
from seqbatch._nn.precision import full_precision
from seqbatch._nn.rnn.native import launch
from seqbatch._nn.rnn.steps import launch as step_launch

PARTS = ("loading", "our RNN kernel", "the rest of the model", "loss", "optimizer")
PASSES = ("forward", "backward")


def all_jobs(folder):
    speech_jobs.record(folder)
    yield speech_jobs.denoising(folder)
    yield speech_jobs.small_recogniser(folder)
    yield speech_jobs.spoken_digits(nn.LSTM)
    yield speech_jobs.spoken_digits(nn.GRU)
    yield speech_jobs.convolutional_recogniser(folder)
    yield speech_jobs.synthesis()
    yield text_jobs.attention_decoder()
    yield text_jobs.language_model()
    yield text_jobs.transformer_encoder()


@full_precision()
def assert_equal_losses(job):
    """On one batch of mixed lengths, from the same weights, and without dropout."""
    indices = next(iter(job.usual.sampler))
    job.usual.model.eval()
    expected = job.usual.loss_of(indices)
    job.usual.model.train()
    for script in job.changed.values():
        script.model.load_state_dict(job.usual.model.state_dict())
        script.model.eval()
        torch.testing.assert_close(script.loss_of(indices), expected, rtol=1e-5, atol=0)
        script.model.train()


def time_epochs(job):
    """The seconds of five rounds, for the usual script and then for each changed one."""
    epochs = [script.epoch for script in (job.usual, *job.changed.values())]
    return race(*epochs, rounds=5, summary=list)


def gains(job, usual, *changed):
    """A row for each changed script. A gain is the median of the rounds' own ratios."""
    for changes, times in zip(job.changed, changed, strict=True):
        gain = median(slow / fast for slow, fast in zip(usual, times, strict=True))
        yield [
            job.name,
            changes,
            f"{median(usual):.2f} s",
            f"{median(times):.2f} s",
            f"{gain:.1f}×",
        ]


def shares_of_rate(job, usual, *changed):
    """Of the CPU's matrix rate, for the products of the last script's linear layers and cells."""
    script = [*job.changed.values()][-1]
    least = multiply_adds(script.model, script.epoch) / matrix_rate()
    return [f"{least / median(times):.0%}" for times in (usual, changed[-1])]


class Clock:
    """Charges the time since the last call to the part that was begun then."""

    def __init__(self):
        self.seconds = Counter()
        self.part = "loading"
        self.began = time.perf_counter()

    def begin(self, part):
        now = time.perf_counter()
        self.seconds[self.part] += now - self.began
        self.part = part
        self.began = now

    def around_kernel(self, function):
        def timed(*arguments, **options):
            self.begin("our RNN kernel")
            result = function(*arguments, **options)
            self.begin("the rest of the model")
            return result

        return timed

    def around_passes(self, module):
        passes = {name: self.around_kernel(getattr(module, name)) for name in PASSES}
        return mock.patch.multiple(module, **passes)


def shares_of_time(script):
    """Of each of `PARTS` in an epoch, forward and backward."""
    clock = Clock()
    with clock.around_passes(launch), clock.around_passes(step_launch):
        for inputs, targets in script.loader():
            clock.begin("the rest of the model")
            prediction = script.model(inputs)
            scores = prediction.data if isinstance(prediction, Padded) else prediction
            scores.register_hook(lambda _: clock.begin("the rest of the model"))
            clock.begin("loss")
            script.loss_fn(prediction, targets).backward()
            clock.begin("optimizer")
            script.optimizer.step()
            script.optimizer.zero_grad()
            clock.begin("loading")
    return [f"{clock.seconds[part] / clock.seconds.total():.0%}" for part in PARTS]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    torch.manual_seed(0)
    table, shares, rates = [], [], []
    with tempfile.TemporaryDirectory() as folder:
        for job in all_jobs(Path(folder)):
            if args.words and not any(word in job.name for word in args.words):
                continue
            for script in (job.usual, *job.changed.values()):
                script.move_to(args.device)
            assert_equal_losses(job)
            times = time_epochs(job)
            table.extend(gains(job, *times))
            if args.device == "cpu":
                shares.append([job.name, *shares_of_time([*job.changed.values()][-1])])
                if any(isinstance(part, nn.RNNCellBase) for part in job.usual.model.modules()):
                    rates.append([job.name, *shares_of_rate(job, *times)])
    name = "some jobs" if args.words else "jobs"
    if args.device == "cuda":
        name += f" on {torch.cuda.get_device_name()}, with torch {torch.__version__}"
    publish(name, ["job", "changes", "usual epoch", "changed", "gain"], table)
    if shares:
        publish(f"{name}-time", ["job", *PARTS], shares)
    if rates:
        publish(f"{name}-rate", ["job", "usual", "changed"], rates)


if __name__ == "__main__":
    main()
