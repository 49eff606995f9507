"""The `ar` format, with the index of symbols that linkers require."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from .._plan.spec import round_up

_MAGIC = b"!<arch>\n"

_Symbols = list[tuple[str, int]]  # Each name, with the offset of the member that defines it.


class Member(NamedTuple):
    """An object file, with the public symbols that it defines."""

    name: str  # At most 15 characters.
    data: bytes
    symbols: Sequence[str]


def archive(members: Sequence[Member], apple: bool) -> bytes:
    """The bytes of a static library, in the BSD variant if `apple` and else in the GNU one.

    No date or owner is stored, so equal members give equal bytes.
    """
    pack, index = (_bsd_member, _bsd_index) if apple else (_gnu_member, _gnu_index)
    packed = [pack(member.name, member.data) for member in members]
    # The index comes first, and its size does not depend on the offsets in it.
    offset = len(_MAGIC) + len(index([(name, 0) for member in members for name in member.symbols]))
    symbols = []
    for member, data in zip(members, packed, strict=True):
        symbols += [(name, offset) for name in member.symbols]
        offset += len(data)
    return b"".join([_MAGIC, index(symbols), *packed])


def _member(name: str, data: bytes) -> bytes:
    return f"{name:16}{0:<12}{0:<6}{0:<6}{644:<8}{len(data):<10}`\n".encode() + data


def _padded(data: bytes, multiple: int) -> bytes:
    return data.ljust(round_up(len(data), multiple), b"\0")


def _gnu_member(name: str, data: bytes) -> bytes:
    return _member(f"{name}/", _padded(data, 2))


def _gnu_index(symbols: _Symbols) -> bytes:
    offsets = struct.pack(f">{1 + len(symbols)}I", len(symbols), *(at for _, at in symbols))
    return _gnu_member("", offsets + "".join(f"{name}\0" for name, _ in symbols).encode())


def _bsd_member(name: str, data: bytes) -> bytes:
    # "#1/20" says that a name of 20 bytes follows the header of 60, which aligns the data to 8.
    return _member("#1/20", name.encode().ljust(20, b"\0") + _padded(data, 8))


def _bsd_index(symbols: _Symbols) -> bytes:
    entries, names = b"", b""
    for name, offset in symbols:
        entries += struct.pack("<2I", len(names), offset)
        names += f"_{name}\0".encode()
    parts = (struct.pack("<I", len(part)) + part for part in (entries, _padded(names, 8)))
    return _bsd_member("__.SYMDEF", b"".join(parts))
