"""A census must not show in the program's own dispatch modes or __torch_function__."""

import torch
from _digest import digest
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.2), nn.Tanh(), nn.Linear(8, 8))
x = torch.randn(4, 8, requires_grad=True)
with FlopCounterMode(display=False) as flops:
    model(x).sum().backward()
print("flops", flops.get_total_flops())


def block(x):
    y = model(x)
    y.tolist()
    return y.sin()


def keep_products():
    return create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])


for name, options in {
    "reentrant": {"use_reentrant": True},
    "not reentrant": {"use_reentrant": False},
    "selective": {"use_reentrant": False, "context_fn": keep_products},
}.items():
    checkpoint(block, x, **options).sum().backward()
    print(name, digest(x.grad))


class Counter(TorchDispatchMode):
    ops = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.ops += 1
        return func(*args, **(kwargs or {}))


with Counter() as counter:
    model(x).sum().backward()
print("ops seen by the program's mode", counter.ops)


class Talkative(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if "get" not in str(func):
            print(getattr(func, "__name__", func))
        return super().__torch_function__(func, types, args, kwargs)


(torch.ones(1).as_subclass(Talkative) + 1).tolist()
