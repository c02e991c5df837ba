"""JSON Lines: an object on each line."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from keras_attn.data.reading.columns import columns_by_name
from keras_attn.data.reading.messages import excerpt, refusal
from keras_attn.data.reading.roles import Request, Row, name_key
from keras_attn.data.reading.tables import SAMPLE_ROWS
from keras_attn.data.reading.textfile import TextFile

_OPENING = re.compile(r'(\[\s*)?\{\s*(["\'].*?["\']\s*:|\}?$)|\[$|\[\s*".*\],?$')
_REMARKS = ("//", "#", "```")
_SURROGATE = re.compile("[\ud800-\udfff]")
# Numbers stay as they are written, so that 1.50 is not 1.5. NaN is Python's missing value.
_DECODER = json.JSONDecoder(
    parse_float=str, parse_int=str, parse_constant=lambda name: None, strict=False
)


def is_json(first_lines: list[str]) -> bool:
    first = next((line for line in first_lines if not line.startswith(_REMARKS)), "")
    # In a TSV whose texts are JSON, a tab and the label come after the object.
    return bool(_OPENING.match(first)) and ("\t" not in first or first.endswith("}"))


def read_json_lines(file: TextFile, request: Request) -> Iterator[Row]:
    """Yield the wanted values of each object."""
    remaining = _objects(file)
    sample = list(islice(remaining, SAMPLE_ROWS))
    if not sample:
        return
    keys = list(dict.fromkeys(key for _, record in sample for key in record))
    # Only for telling which columns are empty.
    rows = [(line, [str(record.get(key) or "") for key in keys]) for line, record in sample]
    positions = columns_by_name(file.path, (sample[0][0], keys), rows, request)
    wanted = [None if position is None else keys[position] for position in positions]
    for line, record in chain(sample, remaining):
        yield line, ["" if key is None else _cell(file, line, record, key) for key in wanted]


def _objects(file: TextFile) -> Iterator[tuple[int, dict[str, Any]]]:
    for line, text in enumerate(file.lines(), start=1):
        text = text.strip().removesuffix(",")
        if not text or text.startswith(_REMARKS):
            continue
        try:
            record, reason = _DECODER.decode(text), ""
        except (ValueError, RecursionError) as error:
            record, reason = None, f" ({getattr(error, 'msg', 'nested too deeply')})"
        if not isinstance(record, dict):
            raise refusal(
                file.path,
                line,
                f"{excerpt(text)} is not one whole JSON object{reason}. Put an object on each line "
                "and no array around them, as to_json(orient='records', lines=True) does.",
            )
        if record:
            yield line, _flattened(record)


def _flattened(record: dict[str, Any]) -> dict[str, Any]:
    """Lift nested keys, as in `{"translation": {"en": ..., "de": ...}}`, where no others are."""
    flat = {key: value for key, value in record.items() if not isinstance(value, dict)}
    if len(flat) < len(record) and (len(flat) < 2 or "translation" in record):
        for value in record.values():
            if isinstance(value, dict):
                flat = value | flat
    return flat


def _cell(file: TextFile, line: int, record: dict[str, Any], key: str) -> str:
    if key not in record:
        key = next((other for other in record if name_key(other) == name_key(key)), key)
    value = record.get(key)
    if isinstance(value, str):
        # Half an emoji, from a text cut short, cannot be encoded later.
        return value if value.isascii() else _SURROGATE.sub("\ufffd", value)
    if isinstance(value, list | dict):
        problem = f"{key!r} holds several values. Give each record one string there."
        raise refusal(file.path, line, problem)
    return "" if value is None else json.dumps(value)
