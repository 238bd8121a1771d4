"""Harmed weights, buffers and optimizer state never reach the disk, and the last healthy checkpoint stays."""

import copy
import math
import pickle

import accelerate
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from safetensors.torch import save_file

import tensorsan as ts
from guard.harming import HARMFUL, Adam, Model, Module, hugging_face, lightning_trainer, rows
from guard.training import failure
from tensorsan._guard.torch import Guard

pytestmark = pytest.mark.filterwarnings("ignore")
each_harm = pytest.mark.parametrize("spoilt", ["weight", "teacher", "mean", "bias.exp_avg_sq"])
each_end = pytest.mark.parametrize(("steps", "on_fault"), [(3, "skip"), (5, "raise")])


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def bad_tensors(function, *args):
    return [row.name.removeprefix("model.") for row in failure(function, *args).tensors]


@each_harm
@each_end
def test_transformers_keeps_the_last_healthy_checkpoint(tmp_path, spoilt, steps, on_fault):
    trainer = hugging_face(tmp_path, spoilt, steps, on_fault)
    assert bad_tensors(trainer.train) == [spoilt]
    assert names(tmp_path) == ["checkpoint-2"]
    if spoilt == "bias.exp_avg_sq":
        trainer.save_model(tmp_path / "rescued")
        assert "model.safetensors" in names(tmp_path / "rescued")
    else:
        assert bad_tensors(trainer.save_model, tmp_path / "checkpoint-2") == [spoilt]


BEST = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "metric_for_best_model": "loss"}


@pytest.mark.parametrize(
    ("options", "left"),
    [
        ({"save_strategy": "no"}, []),
        ({"save_steps": 2}, ["checkpoint-2"]),
        ({"save_strategy": "epoch", "per_epoch": 1}, ["checkpoint-2"]),
        ({**BEST, "load_best_model_at_end": True}, ["checkpoint-2"]),
    ],
    ids=["none", "final", "epoch", "best at the end"],
)
def test_transformers_raises_for_its_last_update(tmp_path, options, left):
    (finding,) = failure(hugging_face(tmp_path, "weight", 3, **options).train).findings
    assert (finding.origin.op, finding.origin.step, names(tmp_path)) == ("Adam.step", HARMFUL, left)


def test_transformers_does_not_save_a_new_best_model_with_harmed_state(tmp_path):
    options = BEST | {"save_strategy": "best", "eval_steps": 1}
    report = failure(hugging_face(tmp_path, "bias.exp_avg_sq", 4, **options).train)
    assert "save was refused" in report.warnings[0].what and names(tmp_path) == ["checkpoint-2"]


def test_transformers_trains_again_only_from_a_checkpoint(tmp_path):
    trainer = hugging_face(tmp_path, "teacher", 4, "skip")
    failure(trainer.train)
    before = contents(tmp_path)
    failure(trainer.train)
    assert contents(tmp_path) == before
    trainer.train(resume_from_checkpoint=True)
    assert names(tmp_path) == ["checkpoint-4"]


def test_weights_that_were_nan_from_the_start_are_not_saved_while_steps_are_skipped(tmp_path):
    trainer = hugging_face(tmp_path, None, 3, "skip")
    trainer.model.bias.data[0] = math.nan
    assert (bad_tensors(trainer.train), names(tmp_path)) == (["bias"], [])


def test_healthy_trainers_save_the_same_and_are_checked_only_at_saves_and_ends(tmp_path, monkeypatch):
    checks, check = [], Guard.check_state
    monkeypatch.setattr(Guard, "check_state", lambda *args, **kwargs: checks.append(1) or check(*args, **kwargs))

    def run(steps, on_fault):
        checks.clear()
        folder = tmp_path / f"{steps}{on_fault}"
        hugging_face(folder, None, steps, on_fault, per_epoch=8, save_steps=steps).train()
        lightning_trainer([ModelCheckpoint(folder, "one", every_n_train_steps=steps)], steps, on_fault).fit(
            Module(None)
        )
        saved = [(folder / f"checkpoint-{steps}" / name).read_bytes() for name in ("model.safetensors", "optimizer.pt")]
        return len(checks), saved, repr(torch.load(folder / "one.ckpt")["optimizer_states"])

    (few, *_), (many, *guarded), (_, *plain) = run(2, "raise"), run(8, "raise"), run(8, None)
    assert few == many > 0 and guarded == plain


@each_harm
@each_end
def test_lightning_keeps_the_last_healthy_checkpoint(tmp_path, device, spoilt, steps, on_fault, caplog):
    callback = ModelCheckpoint(tmp_path, "{step}", save_last=True, save_on_exception=True)
    callbacks = [callback, OnExceptionCheckpoint(tmp_path)]
    trainer = lightning_trainer(callbacks, steps, on_fault, device, devices=1, accumulate_grad_batches=2)
    with pytest.raises(ts.NumericsError, match=spoilt) as caught:
        trainer.fit(Module(spoilt))
    assert caught.value.__context__ is None and "OnExceptionCheckpoint saved nothing" in caplog.text
    assert bad_tensors(trainer.save_checkpoint, tmp_path / "last.ckpt") == [spoilt]
    assert names(tmp_path) == ["last.ckpt", "step=2.ckpt"]
    assert callback.best_model_path == str(tmp_path / "step=2.ckpt")
    assert torch.load(callback.last_model_path)["global_step"] == 2


@pytest.mark.parametrize("automatic", [True, False])
@pytest.mark.parametrize("options", [None, {}, {"monitor": "later", "mode": "max", "save_last": "link"}])
def test_lightning_raises_for_its_last_update(tmp_path, automatic, options):
    callbacks = [] if options is None else [ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, **options)]
    (finding,) = failure(lightning_trainer(callbacks, 3).fit, Module("weight", automatic)).findings
    assert (finding.origin.op, finding.origin.step) == ("Adam.step", HARMFUL)
    assert {path.resolve().name for path in tmp_path.iterdir()} == ({"step=2.ckpt"} if callbacks else set())


def test_lightning_still_saves_on_an_exception_that_left_the_weights_healthy(tmp_path):
    module, data = Module(None), [*rows(2), {"x": torch.ones(2), "labels": torch.tensor([math.inf])}]
    module.train_dataloader = lambda: torch.utils.data.DataLoader(data, batch_size=None)
    failure(lightning_trainer([OnExceptionCheckpoint(tmp_path)], 3).fit, module)
    assert torch.load(tmp_path / "on_exception.ckpt")["global_step"] == 2


def guarded_loop(spoilt, device="cpu"):
    """Two healthy steps have run."""
    model = Model().to(device)
    optimizer = Adam(model, spoilt)

    @ts.guard(model, optimizer)
    def step():
        model(torch.ones(2, device=device), 5.0)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(HARMFUL):
        step()
    return model, optimizer, step


SAVES = {
    "state": lambda model, path: torch.save({"model": model.state_dict()}, path),
    "module": lambda model, path: torch.save(model, f=str(path)),
    "copy": lambda model, path: torch.save(copy.deepcopy(model).cpu().half().state_dict(), path),
    "safetensors": lambda model, path: save_file(model.state_dict(), path),
    "safetensors model": lambda model, path: safetensors.torch.save_model(model, str(path)),
    "numpy": lambda model, path: np.savez(path, weight=model.weight.detach().cpu().numpy()),
    "distributed": lambda model, path: dcp.save(model.state_dict(), checkpoint_id=path),
}


@pytest.mark.parametrize("way", SAVES)
def test_own_save_after_a_harmful_update_is_refused(tmp_path, device, way):
    model, _, step = guarded_loop("weight", device)
    SAVES[way](model, tmp_path / "last")
    before = contents(tmp_path)
    step()
    with pytest.raises((ts.NumericsError, dcp.CheckpointException), match="NaN in the weight weight"):
        SAVES[way](model, tmp_path / "last")
    assert contents(tmp_path) == before != {}


EXPORTS = {
    "onnx": lambda model, x, path: torch.onnx.export(model, (x,), path),
    "export": lambda model, x, path: torch.export.save(torch.export.export(model, (x,)), path),
    "script": lambda model, x, path: torch.jit.save(torch.jit.script(model), path),
    "trace": lambda model, x, path: torch.jit.trace(model, x, check_trace=False).save(path),
}


@pytest.mark.parametrize("way", EXPORTS)
def test_export_of_harmed_weights_is_refused(tmp_path, way):
    model, x = torch.nn.Linear(1, 1), torch.full((1,), 1e10)
    ts.guard(model, optimizer := torch.optim.SGD(model.parameters(), 1e30))
    model(x).backward()
    optimizer.step()
    assert bad_tensors(EXPORTS[way], model, x, tmp_path / "last.pt2") == ["weight"] and not names(tmp_path)


def test_pickle_under_a_trace_is_not_refused_for_another_models_harm():
    model, x = torch.nn.Linear(1, 1), torch.full((1,), 1e10)
    guard = ts.guard(model, optimizer := torch.optim.SGD(model.parameters(), 1e30))
    model(x).backward()
    optimizer.step()
    with ts.trace():
        model(torch.ones(0, 1))
        assert pickle.loads(pickle.dumps(torch.tensor([2.0]))) == 2
    assert bad_tensors(guard.close) == ["weight"]


def test_a_refused_save_pretrained_keeps_the_old_shards(tmp_path):
    sizes = {"n_layer": 1, "n_embd": 8, "n_head": 1, "vocab_size": 16, "n_positions": 4}
    model = transformers.GPT2Model(transformers.GPT2Config(**sizes))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e30)
    model.save_pretrained(tmp_path, max_shard_size=2000)
    before = contents(tmp_path)

    @ts.guard(model, optimizer)
    def step():
        (model(torch.tensor([[1]]))[0].sum() * 1e10).backward()
        optimizer.step()

    step()
    assert bad_tensors(lambda: model.save_pretrained(tmp_path, max_shard_size=2000))
    assert contents(tmp_path) == before and len(list(tmp_path.glob("*.safetensors"))) > 1


@pytest.mark.parametrize("spoilt", ["weight", "bias.exp_avg_sq"])
def test_a_refused_save_state_keeps_the_checkpoint_that_it_would_push_out(tmp_path, spoilt):
    model, optimizer, step = guarded_loop(spoilt)
    project = accelerate.utils.ProjectConfiguration(str(tmp_path), automatic_checkpoint_naming=True, total_limit=1)
    accelerator = accelerate.Accelerator(cpu=True, project_config=project)
    accelerator.prepare(model, optimizer)
    accelerator.save_state()
    before = contents(tmp_path)
    step()
    assert bad_tensors(accelerator.save_state) == [spoilt]
    assert contents(tmp_path) == before != {}


def test_an_object_that_cannot_be_searched_is_saved_with_a_warning(tmp_path, caplog):
    class Lazy(dict):
        def items(self):
            raise RuntimeError("not loaded")

        def __reduce__(self):
            return int, ()

    _model, _optimizer, _step = guarded_loop(None)
    torch.save([Lazy(a=1)], tmp_path / "last")
    assert torch.load(tmp_path / "last", weights_only=False) == [0]
    assert "a save was not checked" in caplog.text


def test_only_what_is_harmed_is_refused(tmp_path):
    model, optimizer, step = guarded_loop("bias.exp_avg_sq")
    step()
    torch.save(model.state_dict(), tmp_path / "weights")
    for _ in range(2):
        assert bad_tensors(torch.save, optimizer.state_dict(), tmp_path / "state") == ["bias.exp_avg_sq"]
    torch.save(copy.deepcopy(optimizer.state_dict()), tmp_path / "to study")
    assert names(tmp_path) == ["to study", "weights"]


def test_save_to_an_open_file_finishes_first(tmp_path):
    model, _, step = guarded_loop("weight")
    step()
    with (tmp_path / "last").open("wb") as file:
        assert not failure(torch.save, model.state_dict(), file).warnings
    assert torch.load(tmp_path / "last")["weight"].isnan().any()


def test_masks_and_state_that_was_loaded_are_saved(tmp_path):
    model = Model()
    model.masked = torch.nn.Parameter(torch.tensor([0, -math.inf]))
    model.register_buffer("scratch", torch.zeros(1), persistent=False)
    optimizer = torch.optim.ASGD([model.masked, model.bias], lambd=0)
    optimizer.state[model.teacher]["bound"] = torch.tensor(math.inf)
    optimizer.add_param_group({"params": [model.teacher]})
    step = ts.guard(model, optimizer)(lambda: (model.masked.softmax(0)[0].backward(), optimizer.step()))
    step()
    model.mask[0], model.scratch[0] = -math.inf, math.nan
    torch.save([model, optimizer.state_dict()], tmp_path / "last")
    assert optimizer.state[model.masked]["ax"].isinf().any() and names(tmp_path) == ["last"]
