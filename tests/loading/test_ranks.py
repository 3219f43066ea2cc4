from pathlib import Path

import pytest
from support import torchrun


@pytest.mark.slow
def test_two_ranks_check_one_another_and_share_streams():
    torchrun(2, Path(__file__).parent / "job_ranks.py")
