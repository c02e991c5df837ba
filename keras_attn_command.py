"""The `keras-attn` command, and the flags of the scripts that it runs.

It is outside the package because importing any part of that starts TensorFlow, for which
`--help` should not wait.
"""

import argparse
import ast
import os
import re
import runpy
import shutil
import sys
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

_PACKAGE = Path(__file__).with_name("keras_attn")
# An install holds the scripts and their sample files at the paths that they have in a clone.
_SAMPLES = _PACKAGE / "samples" if (_PACKAGE / "samples").is_dir() else _PACKAGE.parent

COMMANDS = ("classify", "aspect", "translate", "forecast", "predict")
CORPORA = {
    "classify": "docstrings modules banking77 trec waimai polarity goemotions sick",
    "translate": "dates multi30k tatoeba",
    "aspect": "opinions semeval14",
}
MODELS = {
    "classify": ("lstm", "structured", "multidim", "transformer", "hierarchical"),
    "translate": ("transformer", "bahdanau", "luong", "local"),
    "forecast": ("lstm", "plain-lstm", "transformer"),
}
_NEEDS = {"translate": "sacrebleu", "forecast": "pandas"}
_COLUMNS = {
    "classify": ("text", "pair"),
    "translate": ("source", "target"),
    "aspect": ("text", "aspect", "label"),
    "forecast": (),
    "predict": ("text", "pair", "aspect", "source"),
}
_OTHER_FORMS = {
    "classify": "; fastText; or a folder for each class",
    "translate": "; or two line-aligned files, sources first",
    "aspect": "; or SemEval's three lines a record",
    "predict": "; or a text on each line",
}


def main() -> None:
    """Run the command in `sys.argv`."""
    name = start()
    script = runpy.run_path(str(_script(name)))
    sys.argv = [f"keras-attn {name}", *sys.argv[sys.argv.index(name, 1) + 1 :]]
    script["main"]()


def start() -> str:
    """Answer all that needs no TensorFlow; or else start that, and return the script's name."""
    description = "Train attention models on your own files, and run them."
    parser = argparse.ArgumentParser("keras-attn", description=description)
    version = re.findall('__version__ = "(.*)"', (_PACKAGE / "__init__.py").read_text("utf-8"))
    parser.add_argument("--version", action="version", version=f"keras-attn {version[0]}")
    commands = parser.add_subparsers(dest="command", required=True, parser_class=_Parser)
    for name in COMMANDS:
        text = ast.get_docstring(ast.parse(_script(name).read_bytes())) or ""
        _add_flags(commands.add_parser(name, help=text.split("\n")[0], description=text), name)
    text = "Copy the scripts and the manual's sample files into this folder."
    commands.add_parser("samples", help=text, description=text)
    name = parser.parse_args(sys.argv[1:] or ["--help"]).command
    if name == "samples":
        _copy_samples(parser)
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    import keras_attn_quiet  # noqa: F401

    return name


def script_parser(
    name: str, description: str | None = None, models: Iterable[str] | None = None
) -> argparse.ArgumentParser:
    """Return a parser with a script's flags, to which you may add your own.

    Args:
        name: `classify`, `aspect`, `translate`, `forecast` or `predict`. Any other name gets
            only `--out`, `--epochs` and `--seed`.
        description: For `--help`.
        models: The choices of `--model`, the default first, in place of the script's own.
    """
    parser = _Parser(description=description)
    _add_flags(parser, name, models)
    return parser


class _Parser(argparse.ArgumentParser):
    def parse_known_args(self, *given: Any, **named: Any) -> Any:
        """Name a missing library now, and not after training."""
        parsed = super().parse_known_args(*given, **named)
        if (library := _NEEDS.get(self.get_default("task"))) and not find_spec(library):
            self.exit(2, f"{self.prog} needs {library}: pip install 'keras-attn[examples]'\n")
        return parsed


def _add_flags(
    parser: argparse.ArgumentParser, name: str, models: Iterable[str] | None = None
) -> None:
    parser.set_defaults(task=name)
    add = parser.add_argument
    if choices := list(models or MODELS.get(name, ())):
        add("--model", choices=choices, default=choices[0], help="default: %(default)s")
    if name != "predict":
        out = Path("runs", name)
        add("--out", type=_path, default=out, metavar="DIR", help="default: %(default)s")
        add("--epochs", type=_count, metavar="N", help="default: as many as suit the data")
        add("--seed", type=_seed, default=0, metavar="N", help="default: %(default)s")
    if name not in COMMANDS:
        return

    forms = f"CSV, TSV, JSON, xlsx or Parquet{_OTHER_FORMS.get(name, '')}"
    files = parser.add_argument_group("your own files", forms)
    add_own = {"forecast": _forecast_flags, "predict": _predict_flags}.get(name, _training_flags)
    add_own(parser, files)
    add = files.add_argument
    for role in _COLUMNS[name]:
        add(f"--{role}-column", type=_column, metavar="NAME", help="or a position from 0")
    add("--encoding", help="default: detected")
    add("--separator", help="the text between cells, such as '|||' (default: found)")
    add("--quote", help='the character around cells, or none (default: ")')


def _training_flags(parser: argparse.ArgumentParser, files: Any) -> None:
    add, task = parser.add_argument, parser.get_default("task")
    add("--data", choices=CORPORA[task].split(), help="a named corpus (default: a built-in one)")
    add("--resume", action="store_true", help="continue from any checkpoint in --out")
    if task == "translate":
        add("--preset", choices=["paper"], help="Transformer-tiny, trained for long")
        chosen = "default: chosen on the validation data, or the preset's"
        add("--length-penalty", type=_non_negative, metavar="X", help=chosen)
    else:
        add = parser.add_mutually_exclusive_group().add_argument
        kinds = "a GloVe, word2vec or fastText text file, or a Hugging Face model's name or folder"
        add("--vectors", metavar="SOURCE", help=f"pretrained vectors: {kinds}")
        kinds = "a Hugging Face name or folder, such as sentence-transformers/all-MiniLM-L6-v2"
        add("--encoder", metavar="MODEL", help=f"a pretrained encoder to fine-tune: {kinds}")

    add = files.add_argument
    paths = {"type": _path, "nargs": "+" if task == "translate" else 1, "metavar": "FILE"}
    add("--train", **paths, help="the training data")
    add("--test", **paths, help="the data to predict; its answers are optional")
    add("--valid", **paths, help="the validation data (default: split off the training data)")
    if task == "classify":
        several = "or a position from 0; or several, for a column of 0 and 1 for each label"
        add("--label-column", type=_column, nargs="+", metavar="NAME", help=several)
        add("--label-separator", metavar="TEXT", help="the text between labels in one cell")


def _forecast_flags(parser: argparse.ArgumentParser, files: Any) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    add("--data", choices=["etth1"], help="a published series (default: a made-up one)")
    add("--train", type=_path, metavar="FILE", help="a table with a row for each time")
    add = parser.add_argument
    add("--horizon", type=int, metavar="N", help="steps ahead (default: 96, if the file allows)")
    add("--season", type=int, metavar="N", help="steps in a cycle (default: found in the data)")
    add = files.add_argument
    add("--time-column", type=_column, metavar="NAME", help="or none, to take rows as they come")
    add("--columns", type=_column, nargs="+", metavar="NAME", help="default: all of numbers")
    add("--date-format", metavar="PATTERN", help="such as %%d/%%m/%%Y (default: found)")
    add("--decimal", choices=".,", metavar="MARK", help=". or , (default: found)")
    add("--missing", nargs="+", metavar="CODE", help="codes for a missing reading, or none")


def _predict_flags(parser: argparse.ArgumentParser, files: Any) -> None:
    add = parser.add_argument
    kinds = "a .keras file, the folder of a run, or a Hugging Face classifier's name or folder"
    add("model", type=_path, metavar="MODEL", help=kinds)
    add("file", type=_path, metavar="FILE", help="the texts")
    add("--out", type=_path, default="answers.csv", metavar="CSV", help="default: %(default)s")
    add = parser.add_argument_group("for a translator").add_argument
    add("--beam-size", type=_count, metavar="N", help="default: the model's")
    add("--length-penalty", type=_non_negative, metavar="X", help="default: the model's")
    add("--n-best", type=_count, metavar="N", help="write N translations of each source")
    add("--no-repeat-ngram", type=_count, metavar="N", help="forbid repeated n-grams of N tokens")


def _script(name: str) -> Path:
    return _SAMPLES / "examples" / f"{name}.py"


def _copy_samples(parser: argparse.ArgumentParser) -> None:
    for file in sorted([*_SAMPLES.glob("examples/*.py"), *_SAMPLES.glob("docs/tickets/*.csv")]):
        if (copy := file.relative_to(_SAMPLES)).exists():
            print(f"{copy} is there already, and stays as it is")
            continue
        try:
            copy.parent.mkdir(parents=True, exist_ok=True)
            print(shutil.copyfile(file, copy))
        except OSError as error:
            parser.error(f"cannot write {copy} ({error.strerror}). Run this in another folder.")
    parser.exit()


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1, not {text!r}")
    return int(text)


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**31:
        raise argparse.ArgumentTypeError(f"must be a whole number from 0 to 2^31 - 1, not {text!r}")
    return int(text)


def _non_negative(text: str) -> float:
    if not re.fullmatch(r"\d+\.?\d*|\.\d+", text):
        raise argparse.ArgumentTypeError(f"must be a number from 0, such as 0.6, not {text!r}")
    return float(text)


def _path(text: str) -> Path:
    if not text:  # An unset shell variable would otherwise mean the current folder.
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(text).expanduser()


def _column(text: str) -> str | int:
    return int(text) if text.isdecimal() else text
