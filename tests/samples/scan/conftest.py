import re
import warnings
from contextlib import contextmanager

import pytest


@pytest.fixture(autouse=True)
def rebuilds(caplog):
    """A block that must rebuild a cache of lengths for that reason. Nothing outside one may."""

    def reasons():
        messages = (record.getMessage() for record in caplog.get_records("call"))
        return [message for message in messages if message.startswith("The length cache")]

    @contextmanager
    def block(why):
        assert not reasons()
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            yield
        [reason] = reasons()
        assert re.search(why, reason)
        caplog.clear()

    caplog.set_level("INFO", "seqbatch")
    yield block
    assert not reasons()
