"""For torchrun: `stack_ranks.py CASE...`. Each rank writes what every case gave it to RANK.json.

A case is the name of a function here and that of a stack, as in "faults: zero2 bfloat16". Faults are on the last rank.
"""

import dataclasses
import datetime
import json
import logging.handlers
import math
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

import tensorsan as ts
from guard.stacks import batch, guarded, import_deepspeed, is_last_rank, make, plan_for, train

FORMS = "decorator", "bare"


def run(name, form, *, bad):
    """With `bad` None, the bad batches are left out."""
    stack, plan = make(name), plan_for(name)
    numbers = [number for number in range(max(plan) + 2) if bad is not None or number not in plan]
    log.flush()
    train(stack, guarded(stack, form, on_fault="skip"), numbers, plan if bad else {})
    return {"state": stack.state(), "reports": reports()}


def undated(report):
    """Each rank stamps a report with its own clock."""
    return dataclasses.replace(report, run=None).to_json()


def reports():
    return [undated(record.report) for record in log.buffer if hasattr(record, "report")]


def error_of(function, *args):
    try:
        function(*args)
    except ts.NumericsError as error:
        return undated(error.report)
    except ts.TensorsanError as error:
        return str(error)
    return None


def faults(name):
    return {"never seen": run(name, None, bad=None)} | {form: run(name, form, bad=True) for form in FORMS}


def healthy(name):
    return {form or "plain": run(name, form, bad=False) for form in (None, *FORMS)}


def good_batches(name):
    return [run(name, None, bad=False), run(name, None, bad=None)]


def all_batches(name):
    """For `tensorsan run --guard`, which must then give what `good_batches` does without it."""
    return [run(name, None, bad=False), run(name, None, bad=True)]


def raising(name):
    """The program catches the error, and trains on."""
    plain, found = make(name), {}
    train(plain, plain.step, (0, 1, 3), {})
    for form in FORMS:
        stack = make(name)
        step = guarded(stack, form)
        report = error_of(train, stack, step, range(3), {2: "inside"})
        train(stack, step, [3], {})
        found[form] = {"report": report, "as if never seen": stack.state() == plain.state()}
    return found


def masks(name):
    """A buffer gains a mask in the middle of a window."""

    def mask(module, args):
        calls.append(args)
        if len(calls) > 4:
            module.mask[0] = -math.inf

    states = []
    log.flush()
    for form in (None, *FORMS):
        stack, calls = make(name), []
        stack.net.last.register_buffer("mask", torch.zeros(2))
        stack.net.last.register_forward_pre_hook(mask)
        train(stack, guarded(stack, form), range(3), {})
        del stack.net.last.mask
        states.append(stack.state())
    return {"states": states, "reports": reports()}


def inference(name):
    stack = make(name)
    step = ts.guard(stack.model, on_fault="skip")(torch.no_grad()(stack.loss))
    log.flush()
    results = [step(batch(number, "inside" if is_last_rank() and number == 1 else None)) for number in range(3)]
    return {"skipped": [result is None for result in results], "reports": reports()}


def collapse(name):
    """Under a loss scaler, each of these faults looks like an overflow."""
    found = {}
    for form in FORMS:
        stack = make(name)
        found[form] = error_of(train, stack, guarded(stack, form), range(40), dict.fromkeys(range(40), "backward"))
    return found


def harm(name):
    """The last update before a checkpoint spoils the weights."""
    stack = make(name)
    step, folder = guarded(stack, "bare"), Path(f"harm {name}")
    train(stack, step, [0], {})
    stack.model.save_checkpoint(folder)
    stack.basic.param_groups[0]["lr"] = math.inf
    train(stack, step, [1], {})
    at_save = error_of(stack.model.save_checkpoint, folder)
    at_step = error_of(train, stack, step, [2], {})
    return {"reports": [at_save, at_step], "saved": sorted(path.name for path in folder.glob("*step*"))}


def stalled(name):
    """A finite gradient at step 6 overflows the norm, or else the second moment."""
    stack = make(name)
    step = guarded(stack, "bare", spikes=False)
    log.flush()
    train(stack, step, range(6), {})
    scale = torch.ones(3, 16).index_put_((torch.tensor(2), torch.tensor(5)), torch.tensor(1e25))
    stack.net.last.weight.register_hook(lambda gradient: gradient * scale.to(gradient.dtype))
    train(stack, step, [6], {})
    moments = (state["exp_avg_sq"] for state in stack.basic.state.values())
    return {"reports": reports(), "is frozen": any(moment.isinf().any() for moment in moments)}


def frozen(name):
    """The run goes on from a state in which one element of a second moment is Inf."""
    stack, utils = make(name), import_deepspeed().utils
    train(stack, stack.step, range(4), {})
    moment = utils.safe_get_full_optimizer_state(stack.net.last.weight, "exp_avg_sq").clone()
    moment[0, 0] = math.inf
    utils.safe_set_full_optimizer_state(stack.net.last.weight, moment, "exp_avg_sq")
    log.flush()
    train(stack, guarded(stack, "decorator"), range(4, 6), {})
    return reports()


def gathered(name):
    """Only the last rank's shard is harmed, and each rank saves the whole."""
    stack = make(name)
    train(stack, guarded(stack, "bare"), [0], {})
    shards = [getattr(each, "_local_tensor", each) for each in stack.model.parameters()]
    if is_last_rank():
        next(shard for shard in shards if shard.numel()).data.fill_(math.nan)
    state = get_model_state_dict(stack.model, options=StateDictOptions(full_state_dict=True))
    path = Path(f"gathered {name} {dist.get_rank()}.pt")
    return {"report": error_of(torch.save, state, path), "saved": path.exists()}


def resumed(name):
    first, second = make(name), make(name)
    train(first, guarded(first, "bare", on_fault="skip"), range(3), {1: "inside"})
    first.model.save_checkpoint(f"resumed {name}")
    dist.barrier()
    step = guarded(second, "bare")
    second.model.load_checkpoint(f"resumed {name}")
    return error_of(train, second, step, range(3, 6), {4: "inside"})


def refusal(name):
    """Whether the guard comes after the engine or before it."""
    stack = make(name)
    optimizer = torch.optim.AdamW((net := type(stack.net)()).parameters())
    ts.guard(net, optimizer)
    late = error_of(lambda: import_deepspeed().initialize(model=net, optimizer=optimizer, config=stack.config()))
    return [error_of(ts.guard, stack.model), late]


def trainer(name):
    """transformers' Trainer, with two micro-batches on each rank for each update."""
    from guard.test_integrations import make_trainer
    from tensorsan.integrations import guard_trainer

    def weights(numbers, decorate, bad=None):
        zero = {"stage": int(name[-1]), "reduce_bucket_size": 1000}
        automatic = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
        config = {"zero_optimization": zero, **dict.fromkeys(automatic, "auto")}
        # With no GPU, Accelerate takes each rank for the only one, and so does not share out the data.
        made = decorate(
            make_trainer("out", "any", numbers[dist.get_rank() :: 2], bad, ddp_backend="gloo", deepspeed=config)
        )
        made.train()
        assert type(made.model_wrapped).__name__ == "DeepSpeedEngine"
        return [getattr(each, "ds_tensor", each).tolist() for each in made.model.parameters()]

    log.flush()
    plain = weights([*range(4), *range(8, 12)], lambda made: made)
    skipping = [weights(range(12), lambda made: guard_trainer(made, on_fault="skip"), bad) for bad in (5, 7)]
    same = [weights([*range(4), *range(8, 12)], guard_trainer), *skipping]
    return {"as plain": [each == plain for each in same], "reports": reports()}


warnings.simplefilter("ignore")
dist.init_process_group("gloo", timeout=datetime.timedelta(minutes=5))
logging.getLogger("tensorsan").addHandler(log := logging.handlers.BufferingHandler(100))
import_deepspeed()
results = {}
for case in sys.argv[1:]:
    function, stack_name = case.split(": ")
    results[case] = globals()[function](stack_name)
Path(f"{dist.get_rank()}.json").write_text(json.dumps(results))
dist.destroy_process_group()
