import pytest
import torch

from rnnprim import _graph


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def plans(monkeypatch):
    """Grows with each plan that the engine makes."""
    made, plan = [], _graph.Function._plan
    monkeypatch.setattr(_graph.Function, "_plan", lambda *args: made.append(None) or plan(*args))
    return made
