"""The real transformers Trainer and the real Lightning."""

import math
import pickle

import lightning
import pytest
import torch
import transformers

import tensorsan as ts
from guard.training import Run, batches, failure, mark_of, skipped
from tensorsan.integrations import guard_trainer

pytestmark = pytest.mark.filterwarnings("ignore")


class Llama(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels, divisor):
        loss = super().forward(input_ids=input_ids, labels=labels).loss
        return {"loss": loss / divisor.min()}  # origin


def make_trainer(folder, device, numbers, bad=None, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = Llama(transformers.LlamaConfig(vocab_size=32, attn_implementation="eager", **sizes))
    rows = [{"input_ids": [n, 1, n + 2], "labels": [n, 1, n + 2], "divisor": float(n != bad)} for n in numbers]
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        lr_scheduler_type="constant",
        train_sampling_strategy="sequential",
        save_strategy="no",
        use_cpu=device == "cpu",
        disable_tqdm=True,
        **options,
    )
    return transformers.Trainer(model, arguments, train_dataset=rows)


def weights_after(trainer):
    trainer.train()
    return [weight.tolist() for weight in trainer.model.parameters()]


def test_trainer_raises_with_the_origin(tmp_path):
    (finding,) = failure(guard_trainer(make_trainer(tmp_path, "cpu", range(8), bad=5)).train).findings
    assert (mark_of(finding), finding.origin.step, finding.cause) == ("origin", 2, "division_by_zero")


def test_batch_whose_labels_are_all_ignored_is_named_as_such(tmp_path):
    trainer = make_trainer(tmp_path, "cpu", range(2))
    rows = [{"input_ids": [1, 2, 3], "labels": [-100] * 3}] * 2
    trainer = transformers.Trainer(transformers.LlamaForCausalLM(trainer.model.config), trainer.args, None, rows)
    (finding,) = failure(guard_trainer(trainer).train).findings
    assert "every label of a batch is ignored" in finding.fix


@pytest.mark.parametrize("bad", [0, 4, 5])
def test_trainer_skips_the_window(tmp_path, bad, caplog):
    guarded = guard_trainer(make_trainer(tmp_path, "cpu", range(8), bad), on_fault="skip")
    plain = make_trainer(tmp_path, "cpu", [number for number in range(8) if number // 2 != bad // 2])
    assert weights_after(guarded) == weights_after(plain)
    assert len(skipped(caplog)) == 1 and 0 < guarded.state.log_history[-1]["train_loss"] < 10


@pytest.mark.parametrize("prefilled", [False, True])
def test_cache_is_not_fed_twice_for_a_mask_in_the_logits(tmp_path, prefilled):
    model, cache = make_trainer(tmp_path, "cpu", range(1)).model.model, transformers.DynamicCache()

    @torch.inference_mode()
    def decode(ids, cache):
        return model(ids, past_key_values=cache).last_hidden_state.index_fill(-1, ids[0], -math.inf)

    guarded = ts.guard(model)(decode)
    for step in (decode if prefilled else guarded, guarded, guarded):
        step(torch.tensor([[1]]), cache)
    assert cache.get_seq_length() == 3


@pytest.mark.gpu
def test_trainer_with_a_loss_scaler(tmp_path, caplog):
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    guarded = guard_trainer(make_trainer(tmp_path, "cuda", range(12), 4, fp16=True), on_fault="skip")
    assert torch.tensor(weights_after(guarded)[0]).isfinite().all()
    assert [mark_of(report.findings[0]) for report in skipped(caplog)] == ["origin"]


class Module(lightning.LightningModule):
    def __init__(self, automatic):
        super().__init__()
        self.automatic_optimization = automatic
        self.run = Run()
        self.model = self.run.model

    def training_step(self, batch):
        loss = self.run.loss(batch)
        self.log("loss", loss, batch_size=16)
        if not self.automatic_optimization:
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
        return loss

    def configure_optimizers(self):
        return self.run.optimizer


def fit(data, device, decorate, way, **more):
    options = {
        "automatic": {"gradient_clip_val": 1.0},
        "accumulating": {"accumulate_grad_batches": 2},
        "scaled": {
            "plugins": lightning.pytorch.plugins.MixedPrecision("16-mixed", device, torch.amp.GradScaler(device))
        },
        "manual": {},
    }[way]
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer, module = (
        decorate(lightning.Trainer(accelerator=device, max_epochs=1, **quiet, **options, **more)),
        Module(way != "manual"),
    )
    trainer.fit(module, torch.utils.data.DataLoader(data, batch_size=None))
    return module.run.state()


each_way = pytest.mark.parametrize("way", ["automatic", "accumulating", "scaled", "manual"])


@each_way
def test_lightning_raises_with_the_origin(device, way):
    (finding,) = failure(fit, batches(6, forward=4), device, guard_trainer, way).findings
    assert (mark_of(finding), finding.origin.phase) == ("forward", "forward")
    assert finding.origin.step == (2 if way == "accumulating" else 4)


@each_way
def test_lightning_skips(device, way):
    data = batches(8, forward=4)
    others = data[:4] + data[6 if way == "accumulating" else 5 :]
    guarded = fit(
        data, device, lambda trainer: pickle.loads(pickle.dumps(guard_trainer(trainer, on_fault="skip"))), way
    )
    assert guarded == fit(others, device, lambda trainer: trainer, way)


def test_something_else_is_refused():
    with pytest.raises(TypeError, match="Trainer, not Linear"):
        guard_trainer(torch.nn.Linear(1, 1))
