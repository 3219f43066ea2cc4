"""Timing contenders side by side, and writing the results into the docs."""

import platform
import re
import time
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from torch.nn import functional

from seqbatch._kernels import host

DOCS = Path(__file__).parent.parent / "docs"

without_numba = mock.patch.object(host, "why_no_numba", mock.Mock(return_value="needs Numba"))


def race(*contenders, rounds=7, calls=1, summary=min):
    """Each contender's seconds for a call, at best. All are warmed, then take turns."""
    times = [[] for _ in contenders]
    for _ in range(rounds + 1):
        for contender, spent in zip(contenders, times, strict=True):
            began = time.perf_counter()
            for _ in range(calls):
                contender()
            spent.append((time.perf_counter() - began) / calls)
    return [summary(spent[1:]) for spent in times]


def matrix_rate():
    """The multiply-adds a second in a product of two large matrices, by the faster of two ways.

    On some CPUs, only oneDNN uses the widest vectors.
    """
    square = torch.randn(1024, 1024)
    products = (partial(functional.linear, one, one) for one in (square, square.to_mkldnn()))
    return len(square) ** 3 / min(race(*products, rounds=20))


def cpu_name():
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    return found[1].replace("(R)", "") if found else platform.processor()


def publish(name, header, rows):
    """Print a table, and put it between <!-- name --> and <!-- end --> in the docs."""
    lines = [header, ["---"] * len(header), *rows]
    table = "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)
    if re.search(r"\d(×| m?s\b)", table):
        table += f"\n*Timed on {cpu_name()}.*\n"
    print(f"{name}\n{table}", flush=True)
    place = re.compile(rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    for page in DOCS.glob("*.md"):
        text = page.read_text(encoding="utf-8")
        if place.search(text):
            page.write_text(place.sub(lambda _: table, text, count=1), encoding="utf-8")
