"""The sketch in plain NumPy."""

import numpy as np

from census.oracle import PARTS, dtype_of
from tensorsan import formats
from tensorsan._census.sketch import SKETCH, SUMS

EXACT = ["max_abs", "nan", "inf", "skipped", "fingerprint"]


def reference(array, floor=-np.inf):
    array = np.asarray(array)
    name = array.dtype.name
    native = array.astype(array.dtype.newbyteorder("=")) if array.dtype.byteorder == ">" else array
    parts = native.copy().reshape(-1).view(dtype_of(PARTS.get(name, name)))
    with np.errstate(invalid="ignore"):
        values = parts.astype(np.float64)
    patterns = parts.view(f"u{parts.itemsize}")
    patterns = patterns & (1 << min(formats.get(name).bits, 8 * parts.itemsize)) - 1

    octets, lanes = np.arange(-(-values.size // 8), dtype="u4"), np.arange(8, dtype="u4")
    group = (octets >> 3) * 0x9E3779B1 + 0x7F4A7C15
    group = (group ^ group >> 15) * 0x85EBCA6B
    home = octets & 7 ^ group >> 29
    key = group + home * 0x27D4EB2F
    key = (key ^ key >> 16) * 0x7FEB352D
    buckets = (8 * home[:, None] + lanes).reshape(-1)[: values.size]
    signs = 1.0 - 2.0 * (key[:, None] >> 24 + lanes & 1).reshape(-1)[: values.size]

    words = np.pad(patterns, (0, -values.size % 8)).view("u4").reshape(-1, 2 * patterns.itemsize)
    factors = np.array([pow(0x2C1B3C6D, word, 1 << 32) for word in range(words.shape[1])], "u4")
    fingerprint = int((words.astype("u8") * ((key | 1)[:, None] * factors)).sum(dtype="u8"))
    fingerprint = (fingerprint + values.size * 0x9E3779B97F4A7C15) % (1 << 64)

    skipped = ~(np.abs(values) < 2.0**60) | (values <= floor)
    kept = np.where(skipped, 0.0, values)
    moments = kept.sum(), np.abs(kept).sum(), (kept * kept).sum(), np.abs(kept).max(initial=0)
    counts = np.isnan(values).sum(), np.isinf(values).sum(), skipped.sum()
    return np.array([(np.bincount(buckets, signs * kept, SUMS), *moments, *counts, fingerprint)], SKETCH)[0]


def assert_close(found, expected, accuracy):
    assert found[EXACT].tolist() == expected[EXACT].tolist()
    norm = np.sqrt(expected["squares"]) or expected["magnitude"]
    assert np.linalg.norm(found["sums"] - expected["sums"]) <= accuracy * norm
    assert abs(found["total"] - expected["total"]) <= accuracy * expected["magnitude"]
    for field in ("magnitude", "squares"):
        assert abs(found[field] - expected[field]) <= accuracy * expected[field], field
