"""A saved text model's answers for a new file, as the rows of a table."""

import argparse
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras

from keras_attn.cli.report import as_line
from keras_attn.data.readers import read_split
from keras_attn.data.reading.columns import Request
from keras_attn.data.reading.tables import Form
from keras_attn.data.splits import ASPECT_MARK
from keras_attn.text.models.text_classifier import TextClassifier

_COLUMN_FLAGS = ("text_column", "pair_column", "aspect_column", "source_column")
_SEARCH_FLAGS = ("beam_size", "length_penalty", "n_best", "no_repeat_ngram")
_ROWS_AT_ONCE = 1024  # Enough to group by length, and few enough for the bar to move.


def load_text_model(path: Path, *, pairs: bool | None = None) -> Any:
    """Return the model at `path`: a `.keras` file, a run's folder, or a Hugging Face classifier.

    `pairs` is as in `TextClassifier.from_pretrained`.
    """
    path = path / "model.keras" if (path / "model.keras").is_file() else path
    # A slip in `runs/tickets` must not be sent out as a name.
    is_name = 0 < len(path.parts) <= 2 and not Path(path.parts[0]).exists()
    if (path / "config.json").is_file() or (is_name and path.suffix != ".keras"):
        return TextClassifier.from_pretrained(path.as_posix(), pairs=pairs)
    cure = "Give the model.keras that classify, aspect or translate wrote."
    if not path.is_file():
        raise FileNotFoundError(f"{path}: there is no such file. {cure}")
    try:
        model = keras.saving.load_model(path, compile=False)
    except Exception as error:  # Keras passes on whatever its zip, JSON and HDF5 readers raise.
        raise ValueError(f"{path}: Keras cannot open this ({str(error)[:200]}). {cure}") from None
    if not (hasattr(model, "classify") or hasattr(model, "translate")):
        raise ValueError(f"{path}: this model neither classifies nor translates texts. {cure}")
    return model


def read_inputs(model: Any, args: argparse.Namespace) -> list[Any]:
    """Return every record of `args.file`, in the form that `model` takes."""
    if hasattr(model, "translate"):
        source = args.text_column if args.source_column is None else args.source_column
        columns, unused = {"source": source, "target": None}, ["pair_column", "aspect_column"]
    else:
        roles = ["text"] + ["pair"] * model.pairs + ["aspect"] * model.takes_aspects
        columns = {role: getattr(args, f"{role}_column") for role in roles} | {"label": None}
        unused = [x for x in _COLUMN_FLAGS + _SEARCH_FLAGS if x.split("_")[0] not in roles]
    if given := [name.replace("_", "-") for name in unused if getattr(args, name) is not None]:
        raise ValueError(f"--{given[0]} is not for the kind of model in {args.model}. Omit it.")
    request = Request(Form(args.encoding, args.separator, args.quote), columns)
    request.ignores_answers, request.labels = True, set(getattr(model, "labels", []))
    return read_split([args.file], request, is_test=True).inputs


def answer_rows(model: Any, inputs: list[Any], args: argparse.Namespace) -> Iterator[list[Any]]:
    """Yield a header, then each input beside its answer, under a progress bar."""
    search = {x: getattr(args, x) for x in _SEARCH_FLAGS if getattr(args, x) is not None}
    if translates := hasattr(model, "translate"):
        yield ["source", "translation", "score"]
    else:
        second = ["aspect"] * model.takes_aspects + ["text_pair"] * model.pairs
        answer = ["labels"] if model.multi_label else ["label", "probability"]
        yield ["text", *second, *answer, *(f"p({label})" for label in model.labels)]
    bar, doubts = keras.utils.Progbar(len(inputs), unit_name="text"), []
    bar.update(0)
    for start in range(0, len(inputs), _ROWS_AT_ONCE):
        part = inputs[start : start + _ROWS_AT_ONCE]
        with warnings.catch_warnings(record=True) as caught:
            rows = list(_translations(model, part, search) if translates else _classes(model, part))
        doubts += [f"from record {start + 1:,}: {warning.message}" for warning in caught]
        yield from rows
        bar.add(len(part))
    if doubts:  # Each part would repeat the warning of texts that are cut.
        others = f" {len(doubts) - 1:,} more warnings followed." if doubts[1:] else ""
        warnings.warn(doubts[0] + others, stacklevel=2)


def _classes(model: Any, inputs: list[Any]) -> Iterator[list[Any]]:
    if model.takes_aspects:
        probabilities = model.probabilities(*zip(*inputs, strict=True))
        inputs = [(text.replace(ASPECT_MARK, aspect), aspect) for text, aspect in inputs]
    else:
        probabilities = model.probabilities(inputs)
    for item, answer, row in zip(inputs, model.answers(probabilities), probabilities, strict=True):
        numbers = [round(float(x), 6) for x in row]
        best = [] if model.multi_label else [max(numbers)]
        yield [*([item] if isinstance(item, str) else item), as_line(answer), *best, *numbers]


def _translations(model: Any, sources: list[str], search: dict[str, Any]) -> Iterator[list[Any]]:
    for source, found in zip(sources, model.scored_translations(sources, **search), strict=True):
        yield from ([source, translation, round(score, 6)] for translation, score in found)
