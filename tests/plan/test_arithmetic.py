import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from seqbatch._plan.arithmetic import NATIVE, PORTABLE


@given(st.lists(st.floats(1e-9, 1e6), min_size=1, max_size=9), st.integers(1, 24), st.floats(0, 3))
def test_the_portable_functions_agree_with_numpys(values, whole, fraction):
    values = np.array(values)
    calls = {
        "whole_power": (values, whole),
        "inverse_power": (values, whole),
        "norm": (values, whole),
        "power": (values, fraction),
        "geomspace": (values.min(), values.max(), whole + 1),
        "least_of": (np.ceil(values / 1000), np.array([0, 0.02, 0.98])),
    }
    for name, arguments in calls.items():
        found, expected = (getattr(one, name)(*arguments) for one in (PORTABLE, NATIVE))
        assert_allclose(found, expected, rtol=1e-9, err_msg=name)


@pytest.mark.slow
@pytest.mark.skipif(np.__version__ < "1.26", reason="this NumPy does not list its features")
def test_plans_do_not_depend_on_the_features_of_the_cpu():
    features = np.show_config("dicts")["SIMD Extensions"].get("found", [])
    if not features:
        pytest.skip("NumPy uses no optional feature of this CPU")

    def plans(disabled):
        environment = {**os.environ, "NPY_DISABLE_CPU_FEATURES": " ".join(disabled)}
        job = Path(__file__).with_name("job_plans.py")
        return json.loads(subprocess.check_output([sys.executable, job], env=environment))

    usual, plain = plans([]), plans(features)
    assert len(usual) > 100
    assert [name for name in usual if usual[name] != plain[name]] == []
