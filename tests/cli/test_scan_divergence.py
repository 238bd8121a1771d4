"""A checkpoint whose weights are finite but running away is not one to resume from."""

from math import nan

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import tensorsan as ts
from commands import TENSORSAN, call

LETTERS = {"clean": ".", "diverging": "d", "findings": "N"}


def save_run(folder, magnitudes, name="head.weight", file="model.npz", shape=(2, 2)):
    for step, magnitude in enumerate(magnitudes, 1):
        (path := folder / f"checkpoint-{step}" / file).parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, **{name: np.full(shape, magnitude, np.float32), "body.weight": np.eye(2) / 100})


def verdicts(folder, **options):
    return "".join(LETTERS[each.verdict] for each in ts.scan(folder, **options).scan.checkpoints)


@pytest.mark.parametrize(
    ("magnitudes", "expected"),
    [
        pytest.param([7.91, 7.91, 175, 2.2e7, 5.5e12, 2e18, nan, nan], "..ddddNN", id="MiniLM under SGD"),
        pytest.param([2.2e7, nan], "dN", id="from the first"),
        pytest.param([1, 30, 400, 5000], ".ddd", id="stopped before any NaN"),
        pytest.param([1, 3000, 3100, 2900], ".ddd", id="stays up"),
        pytest.param([8, 175, nan], ".dN", id="on the way to a NaN"),
        pytest.param([1, 3000, 2, 2], ".d..", id="rolled back"),
        pytest.param([1, nan, 2], ".N.", id="rolled back after a NaN"),
        pytest.param([0.02, 3, 25, nan], "...N", id="a sudden NaN"),
        pytest.param([0.02, 5, 200, 790], "....", id="to the size of T5's embeddings"),
        pytest.param([1000, 1500, 2200, 3300], "....", id="large and slow"),
    ],
)
def test_verdicts(tmp_path, magnitudes, expected):
    save_run(tmp_path, magnitudes)
    assert verdicts(tmp_path) == expected


@pytest.mark.parametrize("name", ["lm_head.weight", "params.Dense_0.kernel", "params/embed/embedding", "d/kernel:0"])
def test_what_is_a_weight(tmp_path, name):
    save_run(tmp_path, [1, 1e9], name)
    assert verdicts(tmp_path) == ".d"


@pytest.mark.parametrize(
    "tensor",
    [
        {"name": "state.0.exp_avg_sq"},
        {"name": "opt_state.0.nu.Dense_0.kernel"},
        {"name": "opt.0.nu.Dense_0.kernel"},
        {"name": "fisher.head.weight"},
        {"file": "optimizer.npz"},
        {"file": "optimizer/shard.npz"},
        {"name": "attn.mask"},
        {"name": "loss.pos_weight", "shape": (2,)},
    ],
)
def test_what_may_be_huge(tmp_path, tensor):
    save_run(tmp_path, [1, 1e9], **tensor)
    assert verdicts(tmp_path) == ".."


def test_a_file_may_hold_the_model_and_its_optimizer(tmp_path):
    save_run(tmp_path, [1, 1e9], file="model_optim_rng.npz")
    assert verdicts(tmp_path) == ".d"


def test_a_large_weight_that_is_new_has_not_risen(tmp_path):
    save_run(tmp_path, [2000] * 3)
    save_run(tmp_path, [0], "lora_B.weight")
    assert verdicts(tmp_path) == "..."


def test_a_large_weight_does_not_hide_the_rise_of_another(tmp_path):
    save_run(tmp_path, [790] * 3, "shared.weight", "embeddings.npz")
    save_run(tmp_path, [1, 2, 3000])
    assert verdicts(tmp_path) == "..d"


@pytest.mark.parametrize("mask", [-1e9, -np.inf])
def test_an_allowed_weight_neither_diverges_nor_hides_one_that_does(tmp_path, mask):
    save_run(tmp_path, [mask] * 3, "mask.weight", "mask.npz")
    save_run(tmp_path, [1, 2, 3000])
    assert verdicts(tmp_path, allow="mask") == "..d"


def test_scaled_codes_are_no_magnitudes(tmp_path):
    for step, weight in enumerate([np.ones((2, 2), "f4"), np.full((2, 2), 57344, ml_dtypes.float8_e5m2)]):
        save_file({"head.weight": weight}, tmp_path / f"step-{step}.safetensors")
    assert verdicts(tmp_path) == ".."


def test_it_is_a_finding_and_does_not_read_as_healthy(tmp_path):
    save_run(tmp_path, [7.9, 7.9, 175, 2e7])
    done = call(*TENSORSAN, "scan", ".", "--html", "page.html", cwd=tmp_path)
    assert done.returncode == 3
    assert done.stdout.startswith("Unhealthy: the weights are diverging")
    assert "head.weight  It reaches 175, from 7.9 at step 2" in done.stdout
    assert done.stdout.splitlines()[-2].split() == ["resume", "from", "checkpoint-2"]
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert ">clean<" not in page
    assert "take an earlier one" in done.stdout and "take an earlier one" in page


def test_a_checkpoint_alone_is_diverging_only_by_its_size(tmp_path):
    save_run(tmp_path, [1, 3000, 1e9])
    assert ts.scan(tmp_path / "checkpoint-2").verdict == "clean"
    (finding,) = ts.scan(tmp_path / "checkpoint-3").findings
    assert (finding.cause, finding.origin.tensor) == ("divergence", "head.weight")


@pytest.mark.parametrize("name", ["mlp/linear/w", "layers/dense/vars/0"])
def test_a_name_that_other_data_may_have_needs_a_rise(tmp_path, name):
    save_run(tmp_path, [1, 1e9], name)
    assert verdicts(tmp_path) == ".d"
    assert ts.scan(tmp_path / "checkpoint-2").verdict == "clean"


def test_a_resume_that_rests_on_some_of_the_tensors_says_so(tmp_path):
    for step in (1, 2):
        save_file({"a": np.float32([np.nan]), "b": np.float32([1])}, tmp_path / f"step-{step}.safetensors")
    done = call(*TENSORSAN, "scan", ".", "--include", "b", "--html", "page.html", cwd=tmp_path)
    assert "left out by name were not read" in done.stdout.splitlines()[-1]
    assert "left out by name were not read" in (tmp_path / "page.html").read_text(encoding="utf-8")
