"""The grid of where a tensor's bad values lie."""

import numpy as np
import pytest

from tensorsan._trace import damage


@pytest.mark.parametrize("shape", [(2,), (1000,), (5, 3), (7, 11, 130), (100, 1)])
def test_each_cell_has_the_share_of_its_block(shape, monkeypatch):
    monkeypatch.setattr(damage, "_VALUES_AT_ONCE", 500)
    values = np.random.default_rng(0).choice([1.0, np.nan, -np.inf], shape, p=[0.8, 0.1, 0.1])
    bad = ~np.isfinite(values).reshape(-1, shape[-1])
    (height, width), cells = bad.shape, np.array(damage.damage_of(values).cells)
    rows, columns = min(height, 32), min(width, 64)
    assert cells.shape == (rows, columns)
    for i, j in np.ndindex(rows, columns):
        block = bad[i * height // rows : (i + 1) * height // rows, j * width // columns : (j + 1) * width // columns]
        assert cells[i, j] == block.mean()


def test_one_value_has_no_grid():
    assert damage.damage_of(np.array(np.nan)) is None
