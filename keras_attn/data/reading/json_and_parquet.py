"""Files of records with named fields: JSON Lines, a JSON array, and Parquet."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from keras_attn.data.reading import messages
from keras_attn.data.reading.columns import SAMPLE_ROWS, columns_by_name
from keras_attn.data.reading.label_lists import as_cell
from keras_attn.data.reading.messages import Place, Row, excerpt, refusal
from keras_attn.data.reading.request import LABEL_SEPARATOR_OPTION, Request, Role, name_key
from keras_attn.data.reading.textfile import TextFile, open_bytes

Record = tuple[Place, dict[str, Any]]

_OPENING = re.compile(r'(\[\s*)?\{\s*(["\'].*?["\']\s*:|\}?$)|\[$|\[\s*".*\],?$')
_REMARKS = ("//", "#", "```")
_SURROGATE = re.compile("[\ud800-\udfff]")
# Numbers stay as they are written, so that 1.50 is not 1.5. NaN is Python's missing value.
_DECODER = json.JSONDecoder(
    parse_float=str, parse_int=str, parse_constant=lambda name: None, strict=False
)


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


def parquet_records(path: Path) -> Iterator[Record]:
    """Yield each row of a Parquet file."""
    try:
        from pyarrow import ArrowException, parquet
    except ImportError as error:
        raise ImportError(f"{path}: reading Parquet needs pyarrow: pip install pyarrow") from error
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


def read_records(path: Path, items: Iterator[tuple[Place, Any]], request: Request) -> Iterator[Row]:
    """Yield the wanted values of each record."""
    records = ((place, _fields(path, place, item)) for place, item in items if item != {})
    if not (sample := list(islice(records, SAMPLE_ROWS))):
        return
    keys = list(dict.fromkeys(key for _, record in sample for key in record))
    if len(keys) > messages.MAX_COLUMNS:
        raise refusal(path, None, messages.TOO_WIDE)
    rows = [(place, [str(record.get(key) or "") for key in keys]) for place, record in sample]
    positions = columns_by_name(path, (sample[0][0], keys), rows, request)
    wanted = [
        (role, None if at is None else keys[at])
        for role, at in zip(request.roles, positions, strict=True)
    ]
    for record in chain(sample, records):
        yield (
            record[0],
            [
                "" if key is None else _cell(path, record, key, role, request)
                for role, key in wanted
            ],
        )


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


def _cell(path: Path, record: Record, key: str, role: Role, request: Request) -> str:
    place, fields = record
    if key not in fields:
        key = next((other for other in fields if name_key(other) == name_key(key)), key)
    value = fields.get(key)
    if not isinstance(value, list | dict):
        return _as_string(value)
    cure = "Give each record one string."
    if (
        role.name == "label"
        and isinstance(value, list)
        and not any(isinstance(x, list | dict) for x in value)
    ):
        if request.label_separator:
            return as_cell(list(map(_as_string, value)))
        cure = f"To let a text have several labels, give , as {LABEL_SEPARATOR_OPTION}."
    raise refusal(path, place, f"{key!r} holds several values. {cure}")


def _as_string(value: Any) -> str:
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if value is None or value != value:  # NaN
        return ""
    text = json.dumps(value) if isinstance(value, bool) else str(value)
    # Half an emoji, from a text cut short, cannot be encoded later.
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)
