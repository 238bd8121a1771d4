"""Small real objects for the names that the docs' Python examples leave to the reader."""

import ast
import dataclasses
from functools import cached_property

import numpy as np
import torch

import tensorsan as ts
from docs.stand_in_files import WIDTH, features


@dataclasses.dataclass
class Output:
    loss: torch.Tensor


class Regressor(torch.nn.Linear):
    """Called as the models of transformers are."""

    def forward(self, x, labels):
        return Output((super().forward(x) - labels).square().mean())


class Block(torch.nn.Linear):
    def forward(self, x):
        return x + super().forward(x).relu()


class Training:
    np, torch, ts = np, torch, ts

    @cached_property
    def model(self):
        return Regressor(WIDTH, 1)

    @cached_property
    def optimizer(self):
        return torch.optim.AdamW(self.model.parameters())

    @cached_property
    def batches(self):
        return [{"x": torch.randn(4, WIDTH), "labels": torch.randn(4, 1)} for _ in range(3)]

    @property
    def batch(self):
        return self.batches[0]


class Trainers(Training):
    @cached_property
    def trainer(self):
        import transformers

        sizes = {"vocab_size": 16, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 1}
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
        arguments = transformers.TrainingArguments("out", max_steps=2, use_cpu=True, save_strategy="no", report_to=[])
        samples = [{"input_ids": ids, "labels": ids} for ids in torch.randint(16, (16, 8))]
        return transformers.Trainer(model, arguments, train_dataset=samples)

    @cached_property
    def lightning_trainer(self):
        import lightning

        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        return lightning.Trainer(max_epochs=1, accelerator="cpu", enable_model_summary=False, **quiet)

    @cached_property
    def module(self):
        import lightning

        class Module(lightning.LightningModule):
            def training_step(self, batch):
                return self.model(**batch).loss

            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters())

        module = Module()
        module.model = self.model
        return module

    @property
    def loader(self):
        return torch.utils.data.DataLoader(self.batches, batch_size=None)


class Inference(Training):
    @cached_property
    def model(self):
        return Block(WIDTH, WIDTH)

    @cached_property
    def batches(self):
        return [(torch.from_numpy(features(seed)),) for seed in range(4)]


class Onnx(Training):
    features = features().astype(np.float16)


class Jax(Training):
    @cached_property
    def jax(self):
        import jax

        return jax

    @cached_property
    def params(self):
        return {"w": self.jax.numpy.ones(4)}

    batches = (np.ones(4, np.float32), np.zeros(4, np.float32))

    @staticmethod
    def loss_of(params, batch):
        return (params["w"] * batch).sum()


class TensorRT(Training):
    @cached_property
    def trt(self):
        import tensorrt_rtx

        return tensorrt_rtx

    @property
    def application_logger(self):
        return self.trt.Logger()

    @cached_property
    def builder(self):
        return self.trt.Builder(ts.tensorrt.logger(self.trt))


BY_PAGE = {
    "guard.md": Trainers,
    "headroom.md": Inference,
    "jax.md": Jax,
    "jax-guard.md": Jax,
    "onnx.md": Onnx,
    "tensorrt.md": TensorRT,
}


def provide_names(page, source):
    """The stand-ins for the names that the source reads."""
    torch.manual_seed(0)
    stand_ins = BY_PAGE.get(page, Training)()
    names = {node.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)}
    return {name: getattr(stand_ins, name) for name in sorted(names) if hasattr(type(stand_ins), name)}
