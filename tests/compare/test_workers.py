"""What a DataLoader's workers and other child processes compute."""

import multiprocessing

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

import tensorsan as ts
from compare.calls import assert_clean, refusal, source_of

pytestmark = pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")
SAMPLES = torch.randn(8, 32, generator=torch.Generator().manual_seed(0))


class Samples(Dataset):
    def __init__(self, factor=2.0, offset=0.0, dtype=torch.float32):
        self.samples, self.factor, self.offset = SAMPLES.tanh().to(dtype), factor, offset

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        scaled = self.samples[index].sin() * self.factor
        shifted = scaled + self.offset
        return {"x": (shifted - self.offset).float(), "index": index}


class Stream(IterableDataset):
    def __init__(self, **settings):
        self.samples = Samples(**settings)

    def __iter__(self):
        return map(self.samples.__getitem__, range(3))


def total(loader, batches=3):
    return sum(batch["x"].exp().sum(0) for _, batch in zip(range(batches), loader, strict=False))


def run(kind=Samples, workers=2, **settings):
    return total(DataLoader(kind(**settings), 2, num_workers=workers))


@pytest.mark.parametrize(("kind", "workers"), [(Samples, 2), (Samples, 0), (Stream, 2)])
def test_a_difference_is_blamed_on_its_line_in_the_dataset(kind, workers):
    report = ts.compare(lambda: run(kind), against=lambda: run(kind, workers, factor=2.1))
    assert "* self.factor" in source_of(report, "different_computation")


def test_shadows_follow_a_batch():
    report = ts.compare(lambda: run(workers=1, offset=300.0, dtype=torch.bfloat16), against="float32")
    assert "scaled + self.offset" in source_of(report, "lost_precision")


def test_batches_that_were_fetched_ahead_do_not_count():
    def epochs():
        loader = DataLoader(Samples(), 1, shuffle=True, num_workers=2, persistent_workers=True)
        return total(loader, 1) + total(loader, 3)

    assert_clean(report := ts.compare(epochs, against="itself"))
    assert report.comparison.identical
    assert_clean(ts.compare(run, against=lambda: run(workers=0)))


def test_workers_that_outlive_a_run_are_never_only_rounding():
    loader = DataLoader(Samples(), 2, num_workers=1, persistent_workers=True)
    assert "started before the call" in refusal(ts.compare(lambda: total(loader), against="itself"))
    # Left to the garbage collector, PyTorch may wait seconds for them.
    loader._iterator._shutdown_workers()


def test_other_children_of_a_call_are_never_only_rounding():
    def program():
        with multiprocessing.get_context("fork").Pool(1) as pool:
            return pool.apply(torch.sin, (SAMPLES.clone(),)) * 2

    assert "its own process" in refusal(ts.compare(program, against="float64"))
