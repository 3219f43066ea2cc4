"""Measure training throughput for each bucket size, to choose one."""

from seqbatch._bench.benchmark import benchmark
from seqbatch._bench.result import Result, Row

__all__ = ["Result", "Row", "benchmark"]
