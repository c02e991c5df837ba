"""Fetching the files of named corpora into a cache."""

import os
from pathlib import Path


def corpus_file(corpus: str, name: str) -> Path:
    """Return the path of one file of a published corpus, downloading it if it is not cached."""
    import pooch

    files, key = pooch.create(data_folder(), base_url=""), f"{corpus}/{name}"
    files.load_registry(Path(__file__).with_name("registry.txt"))
    return fetch(files.get_url(key), data_folder() / key, files.registry[key])


def data_folder() -> Path:
    """Return `KERAS_ATTN_DATA`, or else a folder in the user's cache."""
    if chosen := os.environ.get("KERAS_ATTN_DATA"):
        return Path(chosen).expanduser()
    cache = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA")
    return Path(cache or Path.home() / ".cache") / "keras_attn"


def fetch(url: str, path: Path, sha256: str) -> Path:
    """Return `path`, downloading it first if need be. Only a whole, right file is ever cached."""
    import pooch

    if not path.exists():
        try:
            pooch.retrieve(url, sha256, path.name, path.parent)
        except (OSError, ValueError) as error:
            raise OSError(
                f"Could not download {path.name} ({error}). Fetch {url} another way and save it as "
                f"{path}, or set KERAS_ATTN_DATA to a folder with {path.parent.name}/{path.name}."
            ) from error
        path.chmod(0o644)  # pooch leaves it for its owner alone, and the folder may be shared.
    elif pooch.file_hash(str(path)) != sha256:  # pooch would overwrite what a user put there.
        raise ValueError(
            f"{path} has the wrong checksum, so it is damaged or another version. "
            f"Delete it to download it again, or replace it with {url}"
        )
    return path
