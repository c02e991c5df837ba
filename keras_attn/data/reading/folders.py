"""A folder for each class and a file for each text, as Keras lays a corpus out."""

import io
from collections.abc import Iterator
from pathlib import Path

from keras_attn.data.reading.messages import MAX_ROW_CHARACTERS, TOO_LONG, Row, refusal, some, warn
from keras_attn.data.reading.request import Request
from keras_attn.data.reading.textfile import NAME_THE_ENCODING, open_text

_SPLIT_NAMES = {"train", "training", "test", "testing", "val", "valid", "validation", "dev"}


def read_folder(folder: Path, request: Request) -> Iterator[Row]:
    """Yield each file's name, with its text and label, in the order of the names."""
    guessed = []
    for name in _text_files(folder, request):
        file = open_text(folder / name, request.encoding)
        if file.guessed:
            guessed.append(f"{name} as {file.encoding}")
        text = io.StringIO()
        for line in file.lines():
            text.write(line)
            if text.tell() > MAX_ROW_CHARACTERS:
                raise refusal(file.path, None, TOO_LONG)
        yield str(name), [text.getvalue(), name.parts[0] if len(name.parts) > 1 else ""]
    if guessed:
        doubt = f"{len(guessed):,} files are not UTF-8. Read {some(guessed)}."
        warn(folder, f"{doubt} If wrong, {NAME_THE_ENCODING}")


def _text_files(folder: Path, request: Request) -> list[Path]:
    """Return the texts' paths within the folder."""
    entries = list(folder.iterdir())
    # Each class is listed on its own because `rglob` does not enter linked folders.
    paths = entries + [path for entry in entries if entry.is_dir() for path in entry.rglob("*")]
    names = [path.relative_to(folder) for path in paths if path.is_file()]
    names = sorted((name for name in names if not _is_hidden(name)), key=lambda name: name.parts)
    inside = [name for name in names if len(name.parts) > 1]
    classes = {name.parts[0].lower() for name in inside}
    if "train" in classes and classes <= _SPLIT_NAMES:
        problem = f"this holds splits, not classes. Give one of them, such as {folder / 'train'}."
        raise refusal(folder, None, problem)

    # Beside class folders, a loose file is a README. Without them, it is an unlabelled text.
    texts = [name for name in inside or names if name.suffix.lower() == ".txt"]
    if not inside and not (request.is_test and texts):
        problem = "found no class folders. Lay texts out as class_name/text.txt, or give a file."
        raise refusal(folder, None, problem)
    if others := [name for name in inside if texts and name.suffix.lower() != ".txt"]:
        warn(folder, f"skipped {len(others):,} files that do not end in .txt: {some(others)}.")
    return texts or inside


def _is_hidden(name: Path) -> bool:
    return any(part.startswith(".") or part == "__MACOSX" for part in name.parts)
