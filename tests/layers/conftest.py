import pytest


@pytest.fixture
def paths_taken(paths_taken, monkeypatch):
    """Also "groups", the stage that takes packed tokens before a path is chosen."""
    from keras_attn.layers.core import running

    stage = running.attend_in_groups
    monkeypatch.setattr(
        running, "attend_in_groups", lambda *x: paths_taken.append("groups") or stage(*x)
    )
    return paths_taken
