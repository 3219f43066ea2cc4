"""The one place that writes files. Readers see the old file or the new one, never a part."""

import errno
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

Location = str | os.PathLike[str]
Guard = Callable[[Path], str | None]  # why an existing file must be left alone, if it must


def user_path(path: Location) -> Path:
    """With `~` as the home folder."""
    return Path(os.path.expanduser(path))


def check_writable(path: Path, guard: Guard | None = None) -> None:
    """Raise what `atomic_write` is bound to raise, before the work that makes the contents."""
    reason = _why_not_writable(Path(os.path.realpath(path)), guard)
    if reason:
        raise PermissionError(errno.EACCES, reason, os.fspath(path))


def _why_not_writable(real: Path, guard: Guard | None) -> str | None:
    if os.path.exists(real):
        if not real.is_file():
            return "It is not a plain file"
        if guard and (reason := guard(real)):
            return reason
        # Renaming over a read-only file would work, so that is checked here.
        if not os.access(real, os.W_OK):
            return "It is read-only"
    folder = next(parent for parent in real.parents if os.path.exists(parent))
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        return "Its folder cannot be written"
    return None


@contextmanager
def atomic_write(path: Path, guard: Guard | None = None) -> Iterator[BinaryIO]:
    """A file that is replaced keeps its mode. An `OSError` names `path`, not the draft."""
    real = Path(os.path.realpath(path))
    draft = real.with_name(f".{uuid.uuid4().hex}.part")
    try:
        check_writable(path, guard)
        real.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("xb") as file:
            with suppress(OSError):  # there is no old file, or its file system has no modes
                shutil.copymode(real, draft)
            yield file
        draft.replace(real)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from None
    finally:
        with suppress(OSError):
            draft.unlink()
