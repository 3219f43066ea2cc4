import re

import pytest
from support import ROOT, python

SOURCE = ROOT / "src" / "seqbatch"
# Each may import only from those before it.
LAYERS = [
    *("_base", "_frameworks", "_kernels", "_plan", "_samples", "_batch"),
    *("_loading", "_nn", "_diagnose", "_audio", "_hf", "_cli"),
]


def test_the_source_has_those_folders_and_no_other():
    assert {path.parent.name for path in SOURCE.glob("*/__init__.py")} == set(LAYERS)


def test_imports_point_one_way():
    for place, layer in enumerate(LAYERS):
        for path in SOURCE.glob(f"{layer}/**/*.py"):
            used = set(re.findall(r"from seqbatch\.(\w+)", path.read_text(encoding="utf-8")))
            assert used <= set(LAYERS[: place + 1]), path


@pytest.mark.slow
def test_no_framework_is_imported_until_it_is_used():
    code = "import sys, seqbatch as s; [getattr(s, n) for n in dir(s)]; print(*sys.modules)"
    loaded = set(python("-c", code).stdout.split())
    assert "seqbatch._hf.trainer" in loaded
    assert not loaded & {"transformers", "accelerate", "lightning", "datasets", "matplotlib"}
