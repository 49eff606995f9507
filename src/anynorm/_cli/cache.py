"""Empty the folder in which compiled CPU kernels are kept."""

import argparse
import os
from pathlib import Path

from .._backends.cpu.store import disk_cache


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=["clear"], help="remove every stored kernel")


def run(arguments: argparse.Namespace) -> None:
    if (folder := disk_cache.folder()) is None:
        print(f"The cache is {describe()}.")
        return
    entries = disk_cache.entries()
    try:
        for entry in entries:
            Path(entry.path).unlink(missing_ok=True)
    except OSError as error:
        raise SystemExit(f"anynorm cache: {error}") from None
    print(f"Removed {_size(entries)} from {folder}.")


def describe() -> str:
    """The folder and its size, or why there is none."""
    if (folder := disk_cache.folder()) is None:
        return "off, since ANYNORM_CACHE_DIR is empty or the user has no home folder"
    if os.path.exists(folder) and not disk_cache.is_trusted(folder):
        return f"{folder} (unused, since it is another user's or others may write to it)"
    nearest = next(each for each in (folder, *folder.parents) if os.path.exists(each))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        return f"{folder} ({_size(disk_cache.entries())}; nothing can be written there)"
    return f"{folder} ({_size(disk_cache.entries())}; at most {disk_cache.MAX_BYTES >> 20} MiB)"


def _size(entries: list[disk_cache.Entry]) -> str:
    return f"{len(entries)} files of {sum(entry.nbytes for entry in entries) / 2**20:.1f} MiB"
