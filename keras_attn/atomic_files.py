"""Writing a file whole or not at all."""

import glob
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Yield a file that takes the place of `path` only if the block ends without an error."""
    # Not `tempfile`, whose files only their owner can read.
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.part")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())  # Or a power cut could leave the new name on an empty file.
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def discard_partials(path: Path) -> None:
    """Delete what killed processes left of their attempts at `replacing(path)`."""
    for partial in path.parent.glob(f".{glob.escape(path.name)}.*.part"):
        partial.unlink(missing_ok=True)
