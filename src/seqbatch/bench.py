"""Measure a training step, to choose a bucket size or a token budget."""

from seqbatch._diagnose.bench.benchmark import benchmark
from seqbatch._diagnose.bench.result import Result, Row
from seqbatch._diagnose.budget.find import Budget as Budget  # where old pickles look for it
from seqbatch._diagnose.budget.find import find_budget

__all__ = ["Result", "Row", "benchmark", "find_budget"]
