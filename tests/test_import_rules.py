"""Which module may import which."""

import ast
import pathlib
import re

import pytest

import keras_attn

PACKAGE = pathlib.Path(keras_attn.__file__).parent
MAY_IMPORT = {
    "ops": "",
    "layers": "ops",
    "testing": "ops layers",
    "text": "ops layers data explain training serving",
    "data": "text",
    "explain": "ops layers text",
    "training": "ops layers",
    "serving": "ops layers explain",
    "cli": "ops layers explain training serving text data",
}


def imports(folder):
    """Every `(file name, dotted name)` imported under `folder`, also inside functions."""
    for path in (PACKAGE / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((path.name, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                yield from ((path.name, f"{node.module}.{alias.name}") for alias in node.names)


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_go_one_way(folder):
    ours = [(file, name) for file, name in imports(folder) if name.split(".")[0] == "keras_attn"]
    assert ours
    allowed = {folder, "atomic_files", "patterns", *MAY_IMPORT[folder].split()}
    assert [pair for pair in ours if "".join(pair[1].split(".")[1:2]) not in allowed] == []


def test_nothing_imports_the_inside_of_keras():
    assert not [pair for pair in imports(".") if pair[1].startswith("keras.src")]


def test_only_a_few_modules_of_ops_and_layers_name_a_backend():
    found = [*imports("ops"), *imports("layers")]
    files = {file for file, name in found if name.split(".")[0] in ("tensorflow", "jax", "torch")}
    assert files == {
        f"{x}.py" for x in ("backend", "graphs", "kernels", "loops", "recurrence", "turns")
    }


@pytest.mark.parametrize("folder", ["explain", "serving"])
def test_no_private_method_of_a_model_is_called(folder):
    for path in (PACKAGE / folder).rglob("*.py"):
        assert not re.findall(r"\bmodel\._[a-z]\w*", path.read_text(encoding="utf-8")), path
