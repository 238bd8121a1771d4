import pytest

import tensorsan as ts
from census.fixtures import backend, gpu, kernel  # noqa: F401


@pytest.fixture(autouse=True)
def default_mode_and_nothing_left_deferred(monkeypatch):
    monkeypatch.delenv("TENSORSAN_CHECK", raising=False)
    yield
    ts.flush()
