"""The sizes and times of the files that a dataset names, or that lie in a folder that it names."""

import os
import re
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

_LONGEST_PATH = 1024
_SHORT = 16
_TWO_PARTS = re.compile(r"[/\\](?<=\w.)\w")


def file_state(path: Any) -> tuple[int, int] | None:
    """None unless it looks like a file's name, and is one."""
    text = os.fspath(path)
    return _stat(text) if "." in text[-8:] and len(text) <= _LONGEST_PATH else None


def _stat(path: str) -> tuple[int, int] | None:
    with suppress(OSError, ValueError):
        status = os.stat(path)
        return None if os.path.isdir(path) else (status.st_size, status.st_mtime_ns)
    return None


class Folders:
    """Each is read once. Hidden files and those that `is_cache` picks do not count."""

    def __init__(self, is_cache: Callable[[str], bool]) -> None:
        self._is_cache = is_cache
        self._settings: set[str] = set()
        self._states: dict[str, Any] = {}

    def allow(self, settings: Iterable[Any]) -> None:
        """A setting such as "data" or "." may be a folder, alone or in a short list or dict."""
        for value in settings:
            if isinstance(value, str):
                self._settings.add(value)
            elif isinstance(value, list | tuple | dict) and len(value) <= _SHORT:
                items = value.values() if isinstance(value, dict) else value
                self._settings.update(x for x in items if isinstance(x, str) and x.strip("./"))

    def state(self, path: Any) -> Any:
        """None unless it is a folder, or a file whose name has no ending."""
        text = os.fspath(path)
        if len(text) > _LONGEST_PATH or not text.strip("/\\"):
            return None
        # Any other string may be a word of a text, unless it has two parts.
        if isinstance(path, str) and text not in self._settings and not _TWO_PARTS.search(text):
            return None
        if not os.path.isdir(text):
            return _stat(text)
        if text not in self._states:
            self._states[text] = self._checksum(text)
        return self._states[text]

    def _checksum(self, top: str) -> int:
        checksum = 0
        entered = set()  # as a link may lead back
        for folder, inner, files in os.walk(top, followlinks=True):
            real = os.path.realpath(folder)
            names = [] if real in entered else sorted(inner)
            entered.add(real)
            inner[:] = [name for name in names if not name.startswith((".", "__pycache__"))]
            for name in sorted(files):
                file = os.path.join(folder, name)
                if not name.startswith(".") and (state := _stat(file)) and not self._is_cache(file):
                    checksum = zlib.crc32(ascii((file, state)).encode(), checksum)
        return checksum
