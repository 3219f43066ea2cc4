"""A library may drop any private name."""

import sys
from types import SimpleNamespace

import pytest

from seqbatch._frameworks.transformers import keep_columns


def test_a_trainer_without_a_name_is_refused_with_its_version(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", SimpleNamespace(__version__="99.0"))
    with pytest.raises(RuntimeError, match=r"_set_signature_columns_if_needed.*transformers 99\.0"):
        keep_columns(SimpleNamespace(), ["labels"])
