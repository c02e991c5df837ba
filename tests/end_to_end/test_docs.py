"""Every code block of the README, the manual and the notebooks.

Python runs. Shell commands would train, install or need a server, so each script runs only until
it has accepted its flags.
"""

import argparse
import itertools
import json
import os
import re
import runpy
import shlex
import shutil
import socket
import subprocess
import sys
import tomllib
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import keras
import pytest
from tiny_encoders import write_checkpoint, write_sentence_modules

from keras_attn.data.corpora.loaders import LOADERS

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), ROOT / "tests/README.md"]
TOOL = runpy.run_path(str(ROOT / "tools/write_notebooks.py"))
TUTORIALS = {ROOT / page: ROOT / path for page, path in TOOL["NOTEBOOKS"].items()}
ENCODER = Path("sentence-transformers/all-MiniLM-L6-v2")
CLASSIFIER = Path("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
PLACEHOLDER = re.compile(r"\b[A-Z]+\b(?!-)|\.\.\.|[…|]")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


class Block(NamedTuple):
    language: str
    line: int
    code: str


def blocks(page, *languages):
    text = page.read_text("utf-8")
    found = [
        Block(
            match[2], text.count("\n", 0, match.start(3)), re.sub(f"(?m)^{match[1]}", "", match[3])
        )
        for match in FENCE.finditer(text)
    ]
    assert 2 * len(found) == text.count("```"), f"{page.name} has a fence that is not understood"
    return [block for block in found if not languages or block.language in languages]


def prose(page):
    return FENCE.sub("", page.read_text("utf-8"))


@pytest.fixture(autouse=True)
def _offline_in_an_empty_folder(tmp_path, monkeypatch):
    def refuse(*arguments, **options):
        pytest.fail("The manual's code must run offline.")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    policy = keras.config.dtype_policy()
    with mock.patch.dict(os.environ), warnings.catch_warnings():
        yield
    keras.config.set_dtype_policy(policy)


def run_python(page):
    keras.utils.set_random_seed(0)
    namespace = {"__name__": "__main__"}
    for block in blocks(page, "python"):
        # The blank lines make a traceback point into the page.
        exec(compile("\n" * block.line + block.code, str(page), "exec"), namespace)


def commands(script):
    """The words of each simple command, less its variables and redirections."""
    script = re.sub(r"\\\n", " ", script)
    line = ""
    for part in script.splitlines(keepends=True):
        line += part
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        try:
            words = list(lexer)
        except ValueError:  # A quotation goes on in the next line.
            continue
        line = ""
        for joins, run in itertools.groupby(words, {"&&", "||", "|", ";", "&"}.__contains__):
            run = itertools.dropwhile(re.compile(r"\w+=").match, run)
            command = list(itertools.takewhile(lambda word: not word.startswith((">", "<")), run))
            if command and not joins:
                yield command
    assert not line, f"A quotation never closes in {line!r}"


class Parsed(BaseException):
    """Stops a script once it has read its flags."""


def check_script(target, arguments, run):
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser, *given):
        raise Parsed(parse(parser, *given), sys._getframe(1).f_globals.get("NAMES"))

    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", parse_and_stop),
        mock.patch.object(sys, "argv", [target, *arguments]),
        mock.patch.object(sys, "path", [os.path.dirname(target), *sys.path]),
    ):
        try:
            run(target, run_name="__main__")
        except SystemExit as stop:
            assert not stop.code, f"{target} refuses {arguments}"  # noqa: PT017
        except Parsed as parsed:
            flags, names = parsed.args
            assert names is None or set(getattr(flags, "names", ())) <= set(names), flags
            corpora = itertools.chain([None, "etth1"], *LOADERS.values())
            assert getattr(flags, "data", None) in corpora, flags


def check_python(arguments):
    match arguments:
        case ["-c", code, *_]:
            compile(code, "python -c", "exec")
        case ["-m", module, *rest] if module.startswith("keras_attn"):
            check_script(module, rest, runpy.run_module)
        case ["-m", *command]:
            check_command(command)
        case [script, *rest]:
            path = ROOT / script
            assert path.is_file(), f"There is no {script}"
            if "parse_args(" in path.read_text("utf-8"):
                check_script(str(path), rest, runpy.run_path)
            else:
                assert not rest, f"{script} takes no arguments"


def check_command(command):
    program, *arguments = command
    match Path(program).name:
        case "python" | "python3":
            check_python(arguments)
        case "keras-attn":
            check_python(["-m", "keras_attn", *arguments])
        case "pip":
            project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
            for extras in re.findall(r"(?:\.|keras.attn)\[(.*?)\]", " ".join(arguments)):
                assert set(extras.split(",")) <= set(project["optional-dependencies"]), extras
        case "pytest":
            for path in (word for word in arguments if word.startswith("tests")):
                assert (ROOT / path.split("::")[0]).exists(), f"There is no {path}"
        case "curl":
            for flag, body in itertools.pairwise(arguments):
                if flag in ("-d", "--data", "--json") and not body.startswith("@"):
                    json.loads(body)


@pytest.mark.parametrize(
    "page", [x for x in PAGES if blocks(x, "python") and x not in TUTORIALS], ids=lambda x: x.name
)
@pytest.mark.filterwarnings("ignore:Layer .* does not have a `quantize`")  # As the manual says.
def test_the_python_runs(page):
    shutil.copytree(ROOT / "docs/tickets", "docs/tickets")
    ENCODER.parent.mkdir()
    write_checkpoint(ENCODER)  # A folder of that name is read in place of the download.
    write_sentence_modules(ENCODER, {"pooling_mode": "mean"})
    CLASSIFIER.parent.mkdir()
    write_checkpoint(CLASSIFIER, ["NEGATIVE", "POSITIVE"])
    run_python(page)


@pytest.mark.parametrize("page", TUTORIALS, ids=lambda page: page.name)
def test_a_tutorial_runs_as_a_notebook_in_an_empty_folder(page):
    cells = json.loads(TOOL["notebook"](page))["cells"]
    code = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    assert code[1:] == [block.code.strip() for block in blocks(page, "python")]
    namespace = {"__name__": "__main__"}
    for number, source in enumerate(code):
        exec(compile(source, f"{page.name}, block {number}", "exec"), namespace)


@pytest.mark.parametrize("page", TUTORIALS, ids=lambda page: page.name)
def test_a_notebook_is_what_its_tutorial_makes(page):
    same = TUTORIALS[page].read_text("utf-8") == TOOL["notebook"](page)
    assert same, "Edit the tutorial, not the notebook, then run: python tools/write_notebooks.py"


@each_page
def test_the_commands_would_start(page):
    scripts = [block.code for block in blocks(page, "sh")]
    for script in scripts:
        subprocess.run(["bash", "-n"], input=script.encode(), check=True)
    inline = re.findall(r"`(python\s[^`]+)`", prose(page))
    scripts += [" ".join(line.split()) for line in inline if not PLACEHOLDER.search(line)]
    for command in commands("\n".join(scripts)):
        check_command(command)


@each_page
def test_json_parses_and_no_block_escapes_under_another_language(page):
    for block in blocks(page):
        assert block.language in ("python", "sh", "json", "text"), f"line {block.line}"
        if block.language == "json":
            json.loads(block.code)


@each_page
def test_the_links_lead_somewhere(page):
    text = re.sub(r"`[^`]*`", "", prose(page))
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / name if name else page
        assert target.exists(), f"There is no {name}"
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", prose(target))
            assert anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings]


@pytest.mark.parametrize(
    "script",
    [
        "python examples/absent.py",
        "A=1 .venv/bin/python examples/classify.py \\\n --model absent > log",
        "true && python examples/classify.py --data absent  # it's a comment",
        "python benchmarks/quality.py absent",
        'pip install -e ".[absent]"',
        "curl -d '{\"a\":\n}' URL",
    ],
)
def test_a_wrong_command_is_caught(script):
    with pytest.raises((AssertionError, json.JSONDecodeError)):
        list(map(check_command, commands(script)))


def test_a_wrong_block_is_caught_at_its_line(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nx = 0\n```\n\n- Then:\n  ```python\n  1 / x\n  ```\n")
    with pytest.raises(ZeroDivisionError) as caught:
        run_python(page)
    assert caught.traceback[-1].lineno + 1 == 7
