"""The little of WAV, MP3, Ogg and SPHERE that is read here rather than by libsndfile."""

import mmap
import os
import re
import struct
from typing import NamedTuple

_PEEK = 512


class Header(NamedTuple):
    samples: int
    rate: int
    channels: int
    pcm16_at: int | None = None  # where the data starts, in a plain 16-bit WAV


def plain_wav_header(path: str) -> Header | None:
    """For a whole, ordinary 16-bit WAV file; None for anything else.

    Opening a file with libsndfile costs about as much as a short clip's features.
    """
    with open(path, "rb", buffering=0) as file:
        head = file.read(_PEEK)
        size = file.seek(0, os.SEEK_END)
    if len(head) < 44 or head[:4] != b"RIFF" or head[8:16] != b"WAVEfmt ":
        return None
    length, encoding, channels, rate, _, block, bits = struct.unpack_from("<IHHIIHH", head, 16)
    if (encoding, bits, block) != (1, 16, 2 * channels) or not channels or not rate or length < 16:
        return None
    at = 20 + length
    while at + 8 <= len(head):
        name, length = struct.unpack_from("<4sI", head, at)
        at += 8
        if name == b"data":
            whole = 0 < length <= size - at
            return Header(length // block, rate, channels, at) if whole else None
        at += length + length % 2
    return None


def mp3_has_length_tag(path: str) -> bool:
    """Whether the first frame is a Xing or Info tag with a count of frames."""
    with open(path, "rb") as file:
        head = file.read(10)
        skip = 0
        if head[:3] == b"ID3" and len(head) == 10:
            # The ID3 tag's size is big-endian, with seven bits in each byte.
            skip = 10 + sum(byte << 7 * place for place, byte in enumerate(head[:5:-1]))
        file.seek(skip)
        frame = file.read(64)
    at = max(frame.find(b"Xing"), frame.find(b"Info"))
    if not 0 <= at <= len(frame) - 12:
        return False
    has_frame_count = bool(frame[at + 7] & 1)
    return has_frame_count and any(frame[at + 8 : at + 12])


def nist_sample_count(path: str) -> int:
    """What a SPHERE header promises, or 0. libsndfile goes by the file's size alone."""
    with open(path, "rb") as file:
        found = re.search(rb"sample_count -i (\d{1,18})", file.read(1024))
    return int(found[1]) if found else 0


def ogg_is_cut(path: str) -> bool:
    """Whether the last page is incomplete. libsndfile skips it as junk, as it does a tag."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        page = data.rfind(b"OggS\0")
        table = page + 27  # of the sizes of its segments, after their number
        if table > len(data):
            return True
        end = table + data[table - 1] + sum(data[table : table + data[table - 1]])
        ends_stream = data[page + 5] & 4
        return end > len(data) or (end < len(data) and not ends_stream)
