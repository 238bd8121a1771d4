"""Trainers whose third update does harm, although every loss and gradient is finite."""

import math

import lightning
import torch
import transformers
from lightning.pytorch.callbacks import Checkpoint

from tensorsan.integrations import guard_trainer

HARMFUL = 2


class Model(torch.nn.Linear):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(2, 1)
        self.mean = torch.nn.Buffer(torch.zeros(2))
        self.mask = torch.nn.Buffer(torch.tensor([0, -math.inf]))
        self.teacher = torch.nn.Parameter(torch.tensor([0, -math.inf]), requires_grad=False)

    def forward(self, x, labels):
        return {"loss": (super().forward(x) - labels).square().mean()}


class Adam(torch.optim.Adam):
    """`harm` names the tensor that it spoils."""

    def __init__(self, model, harm):
        super().__init__([model.weight, model.bias])
        self.model, self.harm, self.updates = model, harm, 0
        self.register_step_post_hook(Adam.spoil)

    def spoil(self, *_):
        if self.harm and self.updates == HARMFUL:
            if self.harm == "bias.exp_avg_sq":
                self.state[self.model.bias]["exp_avg_sq"].fill_(math.inf)
            else:
                getattr(self.model, self.harm).data[0] = math.nan
        self.updates += 1


def rows(count):
    return [{"x": torch.tensor([1.0, number]), "labels": torch.tensor([5.0])} for number in range(count)]


def hugging_face(folder, harm, steps, on_fault="raise", per_epoch=4, **options):
    """Two calls make an update. With `on_fault=None` it has no guard."""
    options = {"save_steps": 1, "save_total_limit": 1, "use_cpu": True, "disable_tqdm": True} | options
    arguments = transformers.TrainingArguments(
        folder, max_steps=steps, per_device_train_batch_size=1, gradient_accumulation_steps=2, **options
    )
    model = Model().to(arguments.device)
    data = {"train_dataset": rows(2 * per_epoch * arguments.world_size), "eval_dataset": rows(1)}
    trainer = transformers.Trainer(model, arguments, optimizers=(Adam(model, harm), None), **data)
    return guard_trainer(trainer, on_fault=on_fault) if on_fault else trainer


class Module(lightning.LightningModule):
    def __init__(self, harm, automatic=True):
        super().__init__()
        self.model, self.harm, self.automatic_optimization = Model(), harm, automatic

    def training_step(self, batch):
        loss = self.model(**batch)["loss"]
        self.log("later", float(self.global_step), batch_size=1)
        if not self.automatic_optimization:
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
        return loss

    def configure_optimizers(self):
        return Adam(self.model, self.harm)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(rows(2), batch_size=None)


def lightning_trainer(callbacks, steps, on_fault="raise", accelerator="cpu", **options):
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "use_distributed_sampler"), False)
    saves = any(isinstance(callback, Checkpoint) for callback in callbacks)
    trainer = lightning.Trainer(
        accelerator=accelerator, max_steps=steps, callbacks=callbacks, enable_checkpointing=saves, **quiet, **options
    )
    return guard_trainer(trainer, on_fault=on_fault) if on_fault else trainer
