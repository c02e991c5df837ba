import gc
import os
from pathlib import Path

import pytest

# Each test process takes one core, so that `pytest -n auto` does not oversubscribe them.
for name in ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "OMP_NUM_THREADS"):
    os.environ.setdefault(name, "1")

# The tests' tensors are tiny, so oneDNN's and XLA's optimisations cost more than they save.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
os.environ.setdefault(
    "XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
)

# Tracing makes millions of objects, which the collector would otherwise search again and again.
gc.set_threshold(100_000, 20, 20)

ANY_BACKEND = (
    "explain/test_attribute.py",
    "layers/test_contract.py",
    "layers/test_backends.py",
    "layers/test_combinations.py",
    "layers/test_fused.py",
    "layers/test_lost_masks.py",
    "layers/test_packing.py",
    "layers/test_patterns.py",
    "ops/test_fast_paths.py",
    "saved/test_saved_files.py",
    "training/test_token_losses.py",
)
# The files that run under `KERAS_BACKEND=jax` and `KERAS_BACKEND=torch`.
ON_BACKEND = {"jax": ANY_BACKEND, "torch": (*ANY_BACKEND, "oracles/test_captum.py")}

# These files take longest, so they start first.
SLOWEST = {
    *("test_workers.py", "test_examples.py", "test_export_text_models.py", "test_docs.py"),
    *("test_devices.py", "test_contract.py", "test_contract_graphs.py", "test_tflite.py"),
}


@pytest.fixture
def paths_taken(monkeypatch):
    """The names of the fast paths that run, in order."""
    from keras_attn.ops.fast import paths

    taken = []

    def watched(path):
        return path._replace(run=lambda *job: taken.append(path.name) or path.run(*job))

    monkeypatch.setattr(paths, "PATHS", tuple(map(watched, paths.PATHS)))
    return taken


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="Let the tests use the GPU.")


def pytest_configure(config):
    """Many tests are about what a layer does on a CPU, so a GPU is hidden unless asked for."""
    if not config.getoption("gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
        return
    # Otherwise the first worker claims most of the card's memory, and float32 errs by a thousandth.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")


def pytest_ignore_collect(collection_path):
    names = ON_BACKEND.get(os.environ.get("KERAS_BACKEND"))
    if names is None:
        return None
    return not any((Path(__file__).parent / x).is_relative_to(collection_path) for x in names)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in SLOWEST)


def pytest_collection_finish():
    gc.freeze()
