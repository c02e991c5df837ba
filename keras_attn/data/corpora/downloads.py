"""Fetching the files of named corpora into a cache."""

import hashlib
import http.client
import os
import sys
import urllib.request
from pathlib import Path
from typing import IO

from keras_attn.atomic_files import replacing

_CHUNK_BYTES = 1 << 16
_TIMEOUT_SECONDS = 30


def data_folder() -> Path:
    """Return `KERAS_ATTN_DATA`, or else a folder in the user's cache."""
    if chosen := os.environ.get("KERAS_ATTN_DATA"):
        return Path(chosen).expanduser()
    cache = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA")
    return Path(cache or Path.home() / ".cache") / "keras_attn"


def fetch(url: str, path: Path, sha256: str) -> Path:
    """Return `path`, downloading it first if need be. Only a whole, right file is ever cached."""
    if path.exists():
        if hashlib.sha256(path.read_bytes()).hexdigest() != sha256:
            raise ValueError(
                f"{path} has the wrong checksum, so it is damaged or another version. "
                f"Delete it to download it again, or replace it with {url}"
            )
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            if _download(url, file, path.name) != sha256:
                raise OSError("what arrived is cut short or has the wrong checksum")
    except (OSError, http.client.HTTPException) as error:
        raise OSError(
            f"Could not download {path.name} ({error}). Fetch {url} another way and save it as "
            f"{path}, or set KERAS_ATTN_DATA to a folder that holds {path.parent.name}/{path.name}."
        ) from error
    return path


def _download(url: str, file: IO[bytes], name: str) -> str:
    """Copy `url` into `file`, showing progress, and return its SHA-256."""
    digest = hashlib.sha256()
    with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
        total = f" of {response.length / 1e6:.1f}" if response.length else ""
        try:
            while chunk := response.read(_CHUNK_BYTES):
                file.write(chunk)
                digest.update(chunk)
                progress = f"\rDownloading {name}: {file.tell() / 1e6:.1f}{total} MB"
                print(progress, end="", file=sys.stderr, flush=True)
        finally:
            print(file=sys.stderr)
    return digest.hexdigest()
