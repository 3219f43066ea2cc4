"""The installed Numba has each private name that we use."""

import re

import pytest
from support import ROOT

from seqbatch._frameworks import numba as internals

pytestmark = pytest.mark.usefixtures("needs_numba")

SOURCES = {
    path: path.read_text(encoding="utf-8") for path in (ROOT / "src" / "seqbatch").rglob("*.py")
}


def test_no_other_file_imports_numbas_core():
    assert [path.name for path, text in SOURCES.items() if "numba.core" in text] == ["numba.py"]


def test_the_target_is_described():
    platform, name, features = internals.describe_target()
    assert "-" in platform
    assert isinstance(name, str)
    assert isinstance(features, str)


def test_the_machine_code_of_a_function_holds_its_name():
    import numba

    function = numba.cfunc("int64(int64)")(lambda number: number)
    assert function.native_name.encode() in internals.object_code(function)


def test_the_runtime_becomes_known_to_the_linker():
    from llvmlite import binding

    internals.load_runtime()
    assert binding.address_of_symbol("NRT_MemInfo_call_dtor")


def test_a_function_compiles_without_wrappers():
    import numba

    function = numba.njit("int64(int64)", **internals.WITHOUT_WRAPPERS)(lambda number: number)
    assert len(function.signatures) == 1


def test_each_helper_for_instructions_exists():
    used = {name for text in SOURCES.values() for name in re.findall(r"cgutils\.(\w+)", text)}
    assert "unpack_tuple" in used
    assert used <= set(dir(internals.instruction_helpers()))
