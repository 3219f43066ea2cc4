import re

import pytest
from support import ROOT, python

SOURCE = ROOT / "src" / "seqbatch"
# Each may import only from those before it.
LAYERS = [
    *("_arrays", "_arguments", "_messages", "_atomic", "_pickling", "_internals", "_native"),
    *("_plan", "_samples", "_scan", "_sampling", "_stream", "_padded", "_collate", "_nn"),
    *("_loop", "_leaks", "_check", "_manifests", "_audio", "_bench", "_budget", "_hf", "_cli"),
]


def test_imports_point_one_way():
    for place, layer in enumerate(LAYERS):
        for path in [*SOURCE.glob(f"{layer}.py"), *SOURCE.glob(f"{layer}/**/*.py")]:
            used = set(re.findall(r"from seqbatch\.(\w+)", path.read_text(encoding="utf-8")))
            assert used <= set(LAYERS[: place + 1]), path


@pytest.mark.slow
def test_no_framework_is_imported_until_it_is_used():
    code = "import sys, seqbatch as s; [getattr(s, n) for n in dir(s)]; print(*sys.modules)"
    loaded = set(python("-c", code).stdout.split())
    assert "seqbatch._hf.trainer" in loaded
    assert not loaded & {"transformers", "accelerate", "lightning", "datasets", "matplotlib"}
