"""Files of records with named fields: JSON Lines, a JSON array, and Parquet."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from keras_attn.data.reading import messages
from keras_attn.data.reading.messages import Place, Row, excerpt, refusal
from keras_attn.data.reading.textfile import TextFile, open_bytes

_OPENING = re.compile(r'(\[\s*)?\{\s*(["\'].*?["\']\s*:|\}?$)|\[$|\[\s*".*\],?$')
_REMARKS = ("//", "#", "```")
_SURROGATE = re.compile("[\ud800-\udfff]")
# Numbers stay as they are written, so that 1.50 is not 1.5. NaN is Python's missing value.
_DECODER = json.JSONDecoder(
    parse_float=str, parse_int=str, parse_constant=lambda name: None, strict=False
)


class Several(str):
    """A cell that holds a list or an object, as JSON."""


def _first_line(file: TextFile) -> str:
    return next((line for line in file.first_lines(5) if not line.startswith(_REMARKS)), "")


def is_json(file: TextFile) -> bool:
    first = _first_line(file)
    # In a TSV whose texts are JSON, a tab and the label come after the object.
    return bool(_OPENING.match(first)) and ("\t" not in first or first.endswith(("}", "]")))


def json_records(file: TextFile) -> Iterator[tuple[Place, Any]]:
    """Yield the items of a file that is one array, or else the value on each line."""
    line = 0
    try:
        if _first_line(file).startswith("["):
            whole = "".join(file.lines(in_pieces=True))
            items = _DECODER.decode(re.sub("(?m)^(//|```).*", "", whole))
            yield from ((f"record {number}", item) for number, item in enumerate(items, start=1))
            return
        for line, text in enumerate(map(str.strip, file.lines()), start=1):
            if text.removesuffix(",") and not text.startswith(_REMARKS):
                yield line, _DECODER.decode(text.removesuffix(","))
    except (json.JSONDecodeError, RecursionError) as error:
        raise refusal(
            file.path,
            line or getattr(error, "lineno", None),
            f"this is not one whole JSON {'object' if line else 'array'} "
            f"({getattr(error, 'msg', 'nested too deeply')}). Give an object on each line, or an "
            "array of them, as to_json(orient='records') does.",
        ) from None


def parquet_records(path: Path) -> Iterator[tuple[Place, Any]]:
    """Yield each row of a Parquet file."""
    try:
        from pyarrow import ArrowException, parquet
    except ImportError as error:
        cure = "pip install 'keras-attn[parquet]'"
        raise ImportError(f"{path}: reading Parquet needs pyarrow: {cure}") from error
    with open_bytes(path) as file:
        try:
            table = parquet.ParquetFile(file)
            groups = map(table.metadata.row_group, range(table.num_row_groups))
            if sum(group.total_byte_size for group in groups) > messages.MAX_FILE_BYTES:
                raise refusal(path, None, messages.TOO_LARGE)
            rows = (row for batch in table.iter_batches(256) for row in batch.to_pylist())
            yield from ((f"record {number}", row) for number, row in enumerate(rows, start=1))
        except (ArrowException, OSError) as error:
            problem = f"this Parquet file is damaged ({error}). Copy or save it again."
            raise refusal(path, None, problem) from None


def as_rows(path: Path, items: Iterator[tuple[Place, Any]]) -> Iterator[Row]:
    """Yield the names of the fields, and then each record's cells. Case is no part of a name."""
    records = ((place, _fields(path, place, item)) for place, item in items if item != {})
    if not (sample := list(islice(records, messages.SAMPLE_ROWS))):
        return
    first = sample[0][1]
    known = {key.casefold() for key in first}
    later = {key.casefold(): key for _, record in sample for key in record}
    keys = [*first, *(key for folded, key in later.items() if folded not in known)]
    if len(keys) > messages.MAX_COLUMNS:
        raise refusal(path, None, messages.TOO_WIDE)
    yield sample[0][0], keys
    for place, record in chain(sample, records):
        folded = {key.casefold(): value for key, value in record.items()}
        yield place, [as_cell(record.get(key, folded.get(key.casefold()))) for key in keys]


def as_cell(value: Any) -> str:
    """Return a field's value as text."""
    if isinstance(value, list | dict):
        return Several(json.dumps(value, ensure_ascii=False, default=as_cell))
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if value is None or value != value:  # NaN
        return ""
    text = json.dumps(value) if isinstance(value, bool) else str(value)
    # Half an emoji, from a text cut short, cannot be encoded later.
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def _fields(path: Path, place: Place, item: Any) -> dict[str, Any]:
    """Lift nested keys, as in `{"translation": {"en": ..., "de": ...}}`, where no others are."""
    if not isinstance(item, dict):
        cure = "Give each record names, as to_json(orient='records') does."
        raise refusal(path, place, f"{excerpt(str(item))} is not a JSON object. {cure}")
    flat = {key: value for key, value in item.items() if not isinstance(value, dict)}
    if len(flat) < len(item) and (len(flat) < 2 or "translation" in item):
        for value in item.values():
            if isinstance(value, dict):
                flat = value | flat
    return flat
