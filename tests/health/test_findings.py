"""What health says of planted faults and of healthy runs, and that each fix cures its fault."""

import math
from functools import partial

import pytest
import torch
from torch import nn

from health import programs
from health.programs import BF16, FAULTS, FP16, HEALTHY, regression, set_rate, warm_up
from health.watching import Watcher
from tensorsan._analyses.health import CAUSES
from tensorsan._trace.thresholds import SAMPLE_PERIOD

small_model = partial(programs.language_model, layers=1)
EARLY = [name for name, fault in FAULTS.items() if not fault.begins]
FUSED = partial(torch.optim.AdamW, fused=True)


def watched(run, steps=5, **options):
    return Watcher(run, **options).train(steps)


def small(make):
    return make(layers=1) if getattr(make, "func", None) is programs.language_model else make()


class CarefulAdam(torch.optim.Optimizer):
    """Adam, with each of the ways to keep what rounding would lose."""

    def __init__(self, weights, lr, way):
        super().__init__(weights, {"lr": lr, "betas": (0.9, 0.999), "eps": 1e-8})
        self.way = way

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            state = self.state[weight]
            if not state:
                state.update(step=0, exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
                state["kept"] = weight.float() if self.way == "master" else torch.zeros_like(weight)
            state["step"] += 1
            first = state["exp_avg"].lerp_(weight.grad, 0.1) / (1 - 0.9 ** state["step"])
            second = state["exp_avg_sq"].lerp_(weight.grad**2, 0.001) / (1 - 0.999 ** state["step"])
            update = -self.param_groups[0]["lr"] * first / (second.sqrt() + 1e-8)
            if self.way == "master":
                weight.copy_(state["kept"].add_(update))
            elif self.way == "kahan":
                old = weight.clone()
                state["kept"].add_(update).add_(old - weight.add_(state["kept"]))
            elif self.way == "stochastic":
                bits = (weight.float() + update).view(torch.int32)
                weight.copy_(((bits + torch.randint_like(bits, 1 << 16)) & -(1 << 16)).view(torch.float32))
            else:
                weight.add_(update)


def test_each_cause_is_planted():
    assert {fault.cause for fault in FAULTS.values()} == set(CAUSES)


@pytest.mark.parametrize("name", EARLY)
def test_a_planted_fault_is_found_and_names_its_parameters(name):
    watcher = watched(small(FAULTS[name].make), 4)
    (finding,) = [each for each in watcher.findings if each.cause == FAULTS[name].cause]
    (parameter,) = [each for each, _ in watcher.run.model.named_parameters() if finding.origin.tensor.startswith(each)]
    assert parameter in finding.explanation
    assert (finding.origin.file, finding.origin.line) == ("train.py", 21)
    assert "1e-4" not in finding.fix
    assert watcher.harmful == ("oversized_step" in watcher.causes)


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_starts_with_no_finding(name):
    watcher = watched(small(HEALTHY[name]), 4)
    assert not watcher.findings
    assert watcher.figures[3]["update_lost"] < 0.1
    assert not watcher.warnings or name == "pure bfloat16"


@pytest.mark.parametrize(
    ("cause", "options", "change"),
    [
        ("update_lost", {"dtype": BF16}, set_rate(1e-6)),
        ("gradient_underflow", {"autocast": FP16}, programs.set_loss_factor(1e-9)),
        ("moment_overflow", {}, programs.load_broken_moments(lambda moment: moment + math.inf)),
        ("moment_overflow", {"optimizer": FUSED, "outlier": (SAMPLE_PERIOD + 1, 3e11)}, None),
        ("oversized_step", {}, programs.load_broken_moments(torch.zeros_like)),
    ],
)
def test_a_fault_that_begins_just_after_a_sample_is_found_within_50_steps_and_said_once(cause, options, change):
    begins = SAMPLE_PERIOD + 1
    watcher = watched(regression(changes={begins: change}, **options), begins + 50)
    assert watcher.causes == [cause]
    assert watcher.findings[0].origin.step >= begins
    assert len(watcher.figures) < 25


def test_a_larger_eps_in_float16_is_a_finding_but_no_harm():
    watcher = watched(FAULTS["float16 AdamW with eps=1e-4"].make(), 10)
    assert (watcher.causes, watcher.harmful) == (["moment_underflow"], False)
    assert "times the learning rate" in watcher.findings[0].explanation


def test_frozen_norm_weights_are_one_warning():
    watcher = watched(small_model(dtype=BF16), 8)
    (warning,) = watcher.warnings
    assert not watcher.findings
    assert "frozen" in warning
    assert "norm.weight" in warning
    assert "head" not in warning


def test_an_optimizer_that_holds_only_the_norms_gets_a_warning():
    run = small_model(dtype=BF16, optimizer=lambda weights, lr: torch.optim.Adam([w for w in weights if w.dim() > 1]))
    norms = torch.optim.Adam([run.model.norm.weight], 1e-4)
    watcher = Watcher(run)
    norms.register_step_pre_hook(watcher.before)
    norms.register_step_post_hook(watcher.after)
    watcher.run.train(5, lambda *batch: (run.step(*batch), norms.step())[0])
    assert not watcher.findings
    assert any("Most of the update" in each and "norm.weight" in each for each in watcher.warnings)


def test_a_rate_that_warms_up_from_0_and_decays_to_0_is_no_finding():
    run = regression(dtype=BF16)
    run.schedule = warm_up(30, 90)(run.optimizer)
    watcher = watched(run, 90)
    assert max(figures.get("update_lost", 0) for figures in watcher.figures.values()) > 2 / 3
    assert not watcher.findings


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_a_run_that_has_converged_is_no_finding(dtype):
    model, x = nn.Linear(16, 1, bias=False).to(dtype), torch.randn(64, 16, generator=torch.manual_seed(0)).to(dtype)
    optimizer = torch.optim.SGD(model.parameters(), 0.3)
    run = programs.Run(
        model, optimizer, lambda _: (), lambda: (model(x)[:, 0] - x.sum(1) - x[:, 0] ** 2).square().mean()
    )
    watcher = watched(run, 3 * SAMPLE_PERIOD + 4)
    assert watcher.figures[3 * SAMPLE_PERIOD]["update_lost"] > 2 / 3
    assert not watcher.findings


@pytest.mark.parametrize(
    "make",
    [
        partial(regression, autocast=FP16, dead=30),
        partial(regression, autocast=FP16, dead=32),
        partial(regression, autocast=BF16, loss_factor=1e-9),
        partial(small_model, autocast=FP16, lora=True),
        partial(programs.sparse_embedding, sparse=False, optimizer=torch.optim.Adam),
        partial(small_model, autocast=FP16, scaler={"init_scale": 2.0**22}, optimizer=FUSED),
    ],
    ids=["dead ReLUs", "a dead layer", "bfloat16", "LoRA", "unused rows", "skipped steps"],
)
def test_gradients_that_are_truly_zero_or_merely_small_are_not_flushed(make):
    watcher = watched(make(), 8)
    assert watcher.figures
    assert not watcher.findings + watcher.warnings


def test_flushed_gradients_show_in_the_weights_where_the_cast_cannot_be_seen():
    run = small_model(dtype=FP16, optimizer=torch.optim.SGD, lr=1e3)
    run.loss = lambda tokens, targets: nn.functional.cross_entropy(run.model(tokens).flatten(0, 1), targets.flatten())
    run.loss_factor = 1e-5
    assert watched(run).causes == ["gradient_underflow"]


def test_a_gradient_of_nothing_but_zeros_is_a_warning():
    watcher = watched(regression(loss_factor=0))
    assert not watcher.findings
    assert [each.partition(".")[0] for each in watcher.warnings] == ["Every gradient is zero"]


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_weights_that_a_pruning_mask_holds_at_0_have_lost_no_update(dtype):
    run = regression(dtype=dtype)
    masks = {weight: torch.rand(weight.shape) < 0.8 for weight in run.model.parameters()}

    def prune(*_):
        for weight, mask in masks.items():
            weight.data[mask] = 0

    run.optimizer.register_step_post_hook(prune)
    assert not watched(run, 8).findings


def test_float32_that_starts_at_an_optimum_is_only_a_warning():
    watcher = watched(regression(optimizer=torch.optim.SGD, loss_factor=1e-10))
    assert (watcher.causes, len(watcher.warnings)) == ([], 1)


def test_a_hook_that_moves_the_weights_is_no_oversized_step():
    run = regression(lr=1e-4)
    run.optimizer.register_step_post_hook(lambda *_: run.model[0].weight.data.neg_())
    assert not watched(run).findings


@pytest.mark.parametrize(
    "optimizer", [torch.optim.Adafactor, *[programs.muon] * programs.HAS_MUON, programs.adamw_8bit]
)
def test_an_optimizer_whose_rule_is_not_known_is_healthy_at_a_rate_that_works(optimizer):
    assert not watched(small_model(dtype=BF16, optimizer=optimizer, lr=1e-2), 3).findings


def test_state_that_carries_nothing_excuses_no_loss():
    run = small_model(dtype=BF16, optimizer=partial(CarefulAdam, way="careless"), lr=1e-5)
    assert watched(run, 3).causes == ["update_lost"]


@pytest.mark.parametrize(("ignore", "found"), [("train.py:21", []), ("0", ["2.weight"]), ("other.py", ["0.weight"])])
def test_a_line_or_a_module_can_be_ignored(ignore, found):
    watcher = watched(regression(dtype=BF16, lr=1e-6), ignore=[ignore])
    assert [finding.origin.tensor for finding in watcher.findings] == found


# Each fix, followed.


def gain(run, steps=40):
    """By how much the loss on one batch falls, and what health finds on the way."""
    batch = run.batch(-1)
    before, watcher = run.loss(*batch).item(), watched(run, steps)
    return before - run.loss(*batch).item(), watcher.causes


@pytest.mark.parametrize(
    ("words", "cured"),
    [
        ("float32, and compute in bfloat16 with torch.autocast", {"autocast": BF16}),
        ("stochastic rounding", {"dtype": BF16, "optimizer": partial(CarefulAdam, way="stochastic")}),
        ("Kahan", {"dtype": BF16, "optimizer": partial(CarefulAdam, way="kahan")}),
        ("float32", {"dtype": BF16, "optimizer": partial(CarefulAdam, way="master")}),
    ],
)
def test_the_fixes_of_a_lost_update_cure_it(words, cured):
    assert words in watched(regression(dtype=BF16, lr=5e-5)).findings[0].fix
    learned, causes = gain(regression(lr=5e-5, **cured))
    assert not causes
    assert learned > 0.5 * gain(regression(lr=5e-5))[0] > 2 * gain(regression(dtype=BF16, lr=5e-5))[0]


def test_the_fixes_of_flushed_gradients_cure_them():
    faulty = partial(regression, loss_factor=1e-8, optimizer=partial(torch.optim.Adam, eps=1e-15))
    fix = watched(faulty(autocast=FP16)).findings[0].fix
    assert "GradScaler" in fix
    assert "bfloat16" in fix
    assert gain(faulty(autocast=FP16))[0] == 0
    for run in (faulty(autocast=FP16, scaler=torch.amp.GradScaler("cpu")), faulty(autocast=BF16)):
        assert gain(run) == (pytest.approx(gain(faulty())[0], rel=0.05), [])


def test_the_fix_of_an_underflowed_moment_gives_the_run_that_was_meant():
    watcher = watched(small_model(dtype=FP16, optimizer=FUSED))
    assert watcher.causes == ["moment_underflow", "oversized_step"]
    assert all(
        "float32, and compute in float16 with torch.autocast and a GradScaler" in f.fix for f in watcher.findings
    )
    cured = gain(small_model(autocast=FP16, scaler=True, optimizer=FUSED), 8)
    assert cured == (pytest.approx(gain(small_model(), 8)[0], rel=0.01), [])


@pytest.mark.parametrize("name", ["outlier under Adam", "outlier under clipping"])
def test_clipping_by_value_cures_an_overflow(name):
    assert "clip_grad_value_(parameters, 1e4)" in watched(FAULTS[name].make()).findings[0].fix
    run = FAULTS[name].make()
    for weight in run.model.parameters():
        weight.register_post_accumulate_grad_hook(lambda weight: nn.utils.clip_grad_value_(weight, 1e4))
    before = run.model[0].weight.clone()
    assert not watched(run, 1).findings
    assert (run.model[0].weight != before).float().mean() > 0.4


def test_resetting_the_whole_state_cures_moments_that_do_not_fit():
    broken = programs.load_broken_moments(torch.zeros_like)
    assert "reset the optimizer's whole state" in watched(regression(changes={20: broken}), 21).findings[0].fix
    assert not watched(regression(changes={20: lambda run: (broken(run), run.optimizer.state.clear())}), 25).findings
