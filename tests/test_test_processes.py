"""What the processes of the suite itself may do with a GPU."""

import os
from types import SimpleNamespace

import pytest


@pytest.fixture
def configured(request, monkeypatch):
    """The environment of a test process, and of those that it starts, on a machine with a card."""
    plugins = request.config.pluginmanager
    hook = plugins.get_plugin(str(request.path.with_name("conftest.py"))).pytest_configure

    def configure(**options):
        monkeypatch.setattr(os, "environ", environment := {"CUDA_VISIBLE_DEVICES": "0"})
        hook(SimpleNamespace(getoption=options.get))
        return environment

    return configure


def test_no_worker_claims_the_card(configured):
    assert configured(gpu=False)["CUDA_VISIBLE_DEVICES"] == "-1"
    shared = configured(gpu=True)
    assert shared["CUDA_VISIBLE_DEVICES"] == "0"
    assert shared["TF_FORCE_GPU_ALLOW_GROWTH"] == "true"
    assert shared["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
