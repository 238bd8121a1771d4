"""One small training run on each stack. A name such as "zero2 bfloat16 accumulating" picks the stack."""

import contextlib
import gc
import hashlib
import math

import torch
import torch.distributed as dist
from torch import nn

import tensorsan as ts

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 3)
        self.register_buffer("mean", torch.zeros(16))

    def forward(self, x, divisor, factor):
        hidden = self.first(x) / divisor  # inside
        root = ((hidden.square() + 1) * factor).sqrt()  # backward
        self.mean += (hidden.detach().mean(0) - self.mean) / 8
        return self.last(self.norm(hidden - self.mean.to(hidden.dtype)).tanh() + root / 8)


def batch(number, fault=None):
    rank = dist.get_rank() if dist.is_initialized() else 0
    generator = torch.Generator().manual_seed(number * 16 + rank)
    made = {"x": torch.randn(8, 8, generator=generator), "price": torch.rand(8, 3, generator=generator) + 1}
    made |= {"divisor": torch.ones(()), "factor": torch.ones(()), "label": torch.zeros(8, 3)}
    plants = {
        "inside": ("divisor", (), 0),
        "backward": ("factor", (), 0),
        "outside": ("price", (2, 1), 0),
        "input": ("x", (3, 1), math.nan),
        "spike": ("label", 5, 2000),
    }
    if fault:
        name, index, value = plants[fault]
        made[name][index] = value
    return made


def plan_for(name):
    """The faults by step. After one outside the model, a bare guard traces the steps that follow."""
    plan = {1: "inside", 2: "backward", 10: "spike", 11: "outside", 12: "outside", 13: "input"}
    # To a loss scaler these are overflows, and backward never reaches a frozen layer.
    left_out = {"float16": ("backward", "spike"), "frozen": ("backward",)}
    return {step: fault for step, fault in plan.items() if all(fault not in left_out.get(w, ()) for w in name.split())}


class Stack:
    """Plain PyTorch."""

    scaler = scheduler = None
    dtype = torch.float32

    def __init__(self, words):
        torch.manual_seed(0)
        self.words, self.window = words, 3 if "accumulating" in words else 1
        self.half = next((DTYPES[word] for word in words if word in DTYPES), None)
        self.net = Net()
        self.model = self.wrap(self.net)
        self.optimizer = self.make_optimizer()
        self.prepare()

    def wrap(self, net):
        return net

    def make_optimizer(self):
        return torch.optim.AdamW(self.model.parameters(), 0.003)

    def prepare(self):
        pass

    def guarded(self):
        """The arguments of `ts.guard`."""
        return self.model, self.optimizer

    def loss(self, batch):
        y = self.model(*(batch[name].to(self.dtype) for name in ("x", "divisor", "factor"))).float()
        return (y - batch["price"].log() - batch["label"]).square().mean()  # outside

    def step(self, batch, is_last):
        with contextlib.nullcontext() if is_last else self.no_sync():
            loss = self.loss(batch)
            (self.scaler.scale(loss) if self.scaler else loss).backward()
        if is_last:
            if self.scaler:
                self.scaler.unscale_(self.optimizer)
            self.clip()
            if self.scaler:
                self.scaler.step(self.optimizer)
                self.scaler.update()
            else:
                self.optimizer.step()
            self.optimizer.zero_grad()
        return loss

    def no_sync(self):
        return self.model.no_sync() if hasattr(self.model, "no_sync") else contextlib.nullcontext()

    def clip(self):
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)

    def weights(self):
        return [*self.model.parameters(), *self.model.buffers()]

    def state(self):
        """A digest of this rank's weights and buffers, the optimizer's state, the rate and the loss scale."""
        optimizer = self.plain_optimizer()
        items = [*self.weights(), *(each for own in optimizer.state.values() for each in own.values())]
        items += [optimizer.param_groups[0]["lr"], self.loss_scale()]
        parts = (item.to_local() if hasattr(item, "to_local") else item for item in items)
        text = repr([part.tolist() if isinstance(part, torch.Tensor) else part for part in parts])
        assert "nan" not in text and "inf" not in text
        return hashlib.sha256(text.encode()).hexdigest()

    def plain_optimizer(self):
        return self.optimizer

    def loss_scale(self):
        return self.scaler and self.scaler.get_scale()


class Ddp(Stack):
    def wrap(self, net):
        return nn.parallel.DistributedDataParallel(net)


class Fsdp1(Stack):
    def wrap(self, net):
        from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision

        options = {"device_id": torch.device("cpu"), "use_orig_params": "flat" not in self.words}
        if self.half:
            options["mixed_precision"] = MixedPrecision(self.half)
        if "frozen" in self.words:  # the first rank then holds no part of any weight that is trained
            net.requires_grad_(False).last.bias.requires_grad_()
        net.first = FullyShardedDataParallel(net.first, **options)
        return FullyShardedDataParallel(net, **options)

    def prepare(self):
        from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

        if self.half is torch.float16:
            self.scaler = ShardedGradScaler("cpu", 2.0**18)

    def clip(self):
        self.model.clip_grad_norm_(1.0)


class Fsdp2(Stack):
    def wrap(self, net):
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        mesh = dist.DeviceMesh.from_group(dist.group.WORLD, "cpu")
        policy = MixedPrecisionPolicy(self.half, torch.float32)
        fully_shard(net.first, mesh=mesh, mp_policy=policy)
        return fully_shard(net, mesh=mesh, mp_policy=policy)

    @contextlib.contextmanager
    def no_sync(self):
        self.model.set_requires_gradient_sync(False)
        yield
        self.model.set_requires_gradient_sync(True)


class DeepSpeed(Stack):
    def prepare(self):
        deepspeed = import_deepspeed()
        self.dtype, self.basic = self.half or torch.float32, self.optimizer
        schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.99)
        self.model, self.optimizer, *_ = deepspeed.initialize(
            model=self.net, optimizer=self.optimizer, lr_scheduler=schedule, config=self.config()
        )

    def make_optimizer(self):
        groups = [{"params": [each for each in self.net.parameters() if each.dim() == dim]} for dim in (2, 1)]
        return torch.optim.AdamW(groups, 0.003)

    def config(self):
        words = self.words
        zero = {"stage": int(words[0][-1]), "reduce_bucket_size": 1000, "stage3_param_persistence_threshold": 20}
        if "offloaded" in words:
            zero["offload_optimizer"] = {"device": "cpu"}
        return {
            "train_micro_batch_size_per_gpu": 8,
            "gradient_accumulation_steps": self.window,
            "managed_gradient_accumulation": "unmanaged" not in words,
            "gradient_clipping": 0.0 if "unclipped" in words else 1.0,
            "zero_optimization": zero,
            "zero_force_ds_cpu_optimizer": False,
            "bf16": {"enabled": "bfloat16" in words},
            "fp16": {"enabled": "float16" in words, "initial_scale_power": 18, "hysteresis": 1},
            "data_types": {"grad_accum_dtype": "fp32" if "wide" in words else None},
            "torch_autocast": {"enabled": "autocast" in words, "dtype": "bfloat16"},
        }

    def guarded(self):
        if "unwrapped" in self.words:
            return self.net, self.basic
        return (self.model, self.optimizer) if self.window > 1 else (self.model,)

    def step(self, batch, is_last):
        loss = self.loss(batch)
        self.model.backward(loss)
        self.model.step()
        return loss

    def weights(self):
        return [getattr(each, "ds_tensor", each) for each in super().weights()]

    def plain_optimizer(self):
        return self.basic

    def loss_scale(self):
        return self.model._get_optimizer_loss_scale()


class Accelerate(Stack):
    def prepare(self):
        precision = {torch.bfloat16: "bf16", torch.float16: "fp16", None: "no"}[self.half]
        self.accelerator = fresh_accelerator(gradient_accumulation_steps=self.window, mixed_precision=precision)
        if self.half is torch.float16:
            # It turns float16 on only for a GPU.
            self.accelerator.native_amp, self.accelerator.scaler = True, torch.amp.GradScaler("cpu", 2.0**18)
        schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.99)
        self.model, self.optimizer, self.scheduler = self.accelerator.prepare(self.model, self.optimizer, schedule)

    def step(self, batch, is_last):
        with self.accelerator.accumulate(self.model):
            loss = self.loss(batch)
            self.accelerator.backward(loss)
            if self.accelerator.sync_gradients:
                self.accelerator.clip_grad_norm_(self.model.parameters(), 1.0)
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()
        return loss

    def loss_scale(self):
        return self.accelerator.scaler and self.accelerator.scaler.get_scale()


class BitsAndBytes(Stack):
    def make_optimizer(self):
        import bitsandbytes

        kind = getattr(bitsandbytes.optim, self.words[1])
        options = {"momentum": 0.9} if any(name in self.words[1] for name in ("SGD", "LARS")) else {}
        return kind(self.model.parameters(), 0.003, min_8bit_size=32, **options)


def fresh_accelerator(**options):
    from accelerate import Accelerator

    forget_accelerator()
    return Accelerator(cpu=True, **options)


def forget_accelerator():
    """Accelerate keeps its settings for the whole process."""
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state()
    GradientState._reset_state()


def import_deepspeed():
    import deepspeed

    # Its all-reduce through shared memory would take a minute to compile.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # It turns down a CPU that has no float16 instructions, although PyTorch computes in float16 on any.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    return deepspeed


STACKS = {"ddp": Ddp, "fsdp1": Fsdp1, "fsdp2": Fsdp2, "accelerate": Accelerate, "bitsandbytes": BitsAndBytes}


def make(name):
    words = name.split()
    return (DeepSpeed if name.startswith("zero") else STACKS[words[0]])(words)


def guarded(stack, form, **options):
    """The step. A bare guard is kept alive by the optimizer."""
    handle = ts.guard(*stack.guarded(), **options) if form else None
    gc.freeze()  # writing up a finding walks the heap
    return handle(stack.step) if form == "decorator" else stack.step


def train(stack, step, numbers, plan):
    for number in numbers:
        for part in range(stack.window):
            fault = plan.get(number) if is_last_rank() and part == number % stack.window else None
            step(batch(number * stack.window + part, fault), part == stack.window - 1)


def is_last_rank():
    return not dist.is_initialized() or dist.get_rank() == dist.get_world_size() - 1
