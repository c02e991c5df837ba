"""Which module may import which."""

import ast
import pathlib
import re

import pytest

import keras_attn

PACKAGE = pathlib.Path(keras_attn.__file__).parent
# The library's folders, each with those of the library that it may import.
LIBRARY = {
    "ops": "",
    "layers": "ops",
    "explain": "ops layers",
    "testing": "ops layers",
    "training": "ops layers",
    "serving": "ops layers explain",
}
TOOLKIT = {"text": "data", "data": "", "cli": "text data"}
SHARED = {"atomic_files", "patterns"}


def imports(folder):
    """Every `(file name, dotted name)` imported in a folder or a module, also inside functions."""
    for path in [*(PACKAGE / folder).rglob("*.py"), *PACKAGE.glob(f"{folder}.py")]:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((path.name, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                yield from ((path.name, f"{node.module}.{alias.name}") for alias in node.names)


def beyond(folder, allowed):
    """What it imports of the package from elsewhere. The package's top imports everything."""
    names = [(file, [*name.split("."), ""]) for file, name in imports(folder)]
    assert names
    ours = [(file, parts[1]) for file, parts in names if parts[0] == "keras_attn"]
    return [pair for pair in ours if pair[1] not in {folder, *SHARED, *allowed}]


def test_every_folder_has_a_rule():
    found = {path.relative_to(PACKAGE).parts[0] for path in PACKAGE.glob("*/**/*.py")}
    assert found == {*LIBRARY, *TOOLKIT}


@pytest.mark.parametrize("folder", [*LIBRARY, *sorted(SHARED)])
def test_the_library_imports_nothing_from_text_data_or_cli(folder):
    assert beyond(folder, LIBRARY.get(folder, "ops").split()) == []


@pytest.mark.parametrize("folder", TOOLKIT)
def test_the_toolkit_imports_one_way(folder):
    assert beyond(folder, {*LIBRARY, *TOOLKIT[folder].split()} - {"testing"}) == []


def test_nothing_imports_the_inside_of_keras():
    assert not [pair for pair in imports(".") if pair[1].startswith("keras.src")]


def test_only_a_few_modules_of_ops_and_layers_name_a_backend():
    found = [*imports("ops"), *imports("layers")]
    files = {file for file, name in found if name.split(".")[0] in ("tensorflow", "jax", "torch")}
    named = ("backend", "early_end", "graphs", "kernels", "loops", "recurrence", "turns")
    assert files == {f"{x}.py" for x in named}


@pytest.mark.parametrize("folder", ["explain", "serving"])
def test_no_private_method_of_a_model_is_called(folder):
    for path in (PACKAGE / folder).rglob("*.py"):
        assert not re.findall(r"\bmodel\._[a-z]\w*", path.read_text(encoding="utf-8")), path
