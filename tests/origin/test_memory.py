"""Regions may err only toward "they overlap" and "it does not cover"."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from tensorsan._frontends.torch.buffers import Region

AXES = st.lists(st.tuples(st.integers(1, 4), st.integers(0, 9)), max_size=3)
VIEWS = st.tuples(st.integers(0, 12), AXES)


def region_and_elements(view):
    offset, axes = view
    shape, strides = [length for length, _ in axes], [stride for _, stride in axes]
    indices = itertools.product(*map(range, shape))
    elements = {offset + sum(i * stride for i, stride in zip(index, strides, strict=True)) for index in indices}
    return Region.of(offset, shape, strides, 4), elements


@settings(derandomize=True, max_examples=1500, deadline=None)
@given(VIEWS, VIEWS)
def test_regions_are_safe(one, other):
    (a, in_a), (b, in_b) = region_and_elements(one), region_and_elements(other)
    assert a.overlaps(b) or not in_a & in_b
    assert not a.covers(b) or in_b <= in_a


def test_rows_and_columns_of_a_matrix_are_told_apart():
    columns = [Region.of(column, (4, 2), (8, 1), 4) for column in (0, 2, 3)]
    assert [columns[0].overlaps(columns[1]), columns[1].overlaps(columns[2])] == [False, True]
    assert not Region.of(0, (8,), (1,), 4).overlaps(Region.of(8, (8,), (1,), 4))
    assert Region.of(0, (4, 8), (8, 1), 4).covers(columns[0])
