"""Fetching the files of named corpora into a cache."""

import os
from pathlib import Path

REGISTRY = Path(__file__).with_name("registry.txt")


def corpus_file(corpus: str, name: str) -> Path:
    """Return the path of one file of a published corpus. Only a whole, right file is cached."""
    import pooch  # `keras.utils.get_file` has no time limit, and overwrites a user's own copy.

    files = pooch.create(data_folder(), base_url="", allow_updates=False)
    files.load_registry(REGISTRY)
    path, url = data_folder() / corpus / name, files.get_url(f"{corpus}/{name}")
    was_there = path.exists()
    try:
        files.fetch(f"{corpus}/{name}")
    except (OSError, ValueError) as error:
        if was_there:
            problem = f"{path} is unreadable, or has the wrong checksum. Delete it to download it"
            raise ValueError(f"{problem} again, or replace it with {url}") from error
        raise OSError(
            f"Could not download {name} ({error}). Fetch {url} another way and save it as {path}, "
            f"or set KERAS_ATTN_DATA to a folder with {corpus}/{name}."
        ) from error
    if not was_there:
        path.chmod(0o644)  # pooch leaves it for its owner alone, and the folder may be shared.
    return path


def data_folder() -> Path:
    """Return `KERAS_ATTN_DATA`, or else a folder in the user's cache."""
    if chosen := os.environ.get("KERAS_ATTN_DATA"):
        return Path(chosen).expanduser()
    cache = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA")
    return Path(cache or Path.home() / ".cache") / "keras_attn"
