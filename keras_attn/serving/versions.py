"""Numbered folders that appear whole or not at all, since a server loads one on sight."""

import contextlib
import os
import shutil
import time
import uuid
from collections.abc import Callable
from pathlib import Path

_UNFINISHED = ".unfinished-"
_ABANDONED_AFTER = 24 * 3600  # Seconds. A younger folder may belong to a running export.


def write_version(base_dir: Path, write: Callable[[Path], None]) -> Path:
    """Have `write` fill a hidden folder, then give it the next number in one rename."""
    base_dir.mkdir(parents=True, exist_ok=True)
    for folder in base_dir.glob(f"{_UNFINISHED}*"):
        with contextlib.suppress(OSError):  # Another export may have renamed or removed it.
            if time.time() - folder.stat().st_mtime > _ABANDONED_AFTER:
                shutil.rmtree(folder)
    # Not `mkdtemp`, whose folder a server that runs as another user could not read.
    unfinished = base_dir / f"{_UNFINISHED}{uuid.uuid4().hex}"
    unfinished.mkdir()
    try:
        write(unfinished)
        for path in [*unfinished.rglob("*"), unfinished]:
            _flush(path)
        version = _rename_to_next(unfinished)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)
    _flush(base_dir)
    return version


def _rename_to_next(unfinished: Path) -> Path:
    while True:
        numbers = (int(x) for x in os.listdir(unfinished.parent) if x.isascii() and x.isdigit())
        version = unfinished.with_name(str(max(numbers, default=0) + 1))
        try:
            return unfinished.rename(version)  # It cannot replace a folder that holds anything.
        except OSError:
            if not version.exists():  # Otherwise another export took the number first.
                raise


def _flush(path: Path) -> None:
    """Put a file or folder on the disk, so that a power cut cannot undo it and keep the rename."""
    if os.name == "nt":  # Windows flushes neither a folder nor a file opened for reading.
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
