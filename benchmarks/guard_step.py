"""A training step on a GPU: plain, guarded, and under the checks that people write by hand, interleaved in one run.

python benchmarks/guard_step.py [--workloads gpt2 llama launch-bound compiled-llama] [--seconds 20]
                                [--loop fused|foreach|scaler|trainer]
"""

import collections
import contextlib
import copy
import gc
import random
import statistics
import tempfile
import time
import warnings

import recording
import torch
import transformers
from training_step import LABELS, WORKLOADS, outside_allocator

import tensorsan as ts
from tensorsan._guard.torch import hooks
from tensorsan.integrations import guard_trainer

COMPILED = "compiled-"
STEPS_A_TURN = 8
STEPS_OF_HISTORY = 24
"""By then the limits for spikes are set, and health is measured as seldom as in a long run."""
GUARDS = "decorator", "plain loop"


def foreach_norm(weights):
    """The cheapest check by hand. It names nothing."""
    norms = torch._foreach_norm([weight.grad for weight in weights])
    return torch.stack(norms).sum().isfinite().item()


def each_gradient(weights):
    return all(weight.grad.isfinite().all().item() for weight in weights)


def make_model(workload):
    config, dtype, batch, length = WORKLOADS[workload.removeprefix(COMPILED)]
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).train()
        ids = torch.randint(config.vocab_size, (batch, length))
    if workload.startswith(COMPILED):
        model.config.use_cache = False
        for layer in model.model.layers:
            layer.compile()
    return model, ids


def make_steps(model, loop):
    weights = list(model.parameters())
    half = torch.float16 if loop == "scaler" else torch.bfloat16
    scaler = torch.amp.GradScaler(enabled=loop == "scaler")

    def make_step(optimizer, check=None):
        def step(ids):
            with torch.autocast("cuda", half, enabled=model.dtype is torch.float32):
                loss = model(input_ids=ids, labels=ids).loss
            scaler.scale(loss).backward()
            if check:
                check(weights)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

        return step

    # A guard's hooks stay on its optimizer, so each has a twin with the same state.
    plain, decorated, looped = (torch.optim.AdamW(weights, lr=1e-5, fused=loop != "foreach") for _ in range(3))
    decorated.state = looped.state = plain.state
    ts.guard(model, looped)
    # That guard would hear of the other steps' calls of the model, and slow them down.
    unguarded = hooks.unwatched()
    return {
        "plain": unguarded(make_step(plain)),
        "decorator": ts.guard(model, decorated)(make_step(decorated)),
        "plain loop": make_step(looped),
        "foreach norm, one wait": unguarded(make_step(plain, foreach_norm)),
        "each gradient": unguarded(make_step(plain, each_gradient)),
    }


def measure(step, ids):
    """Seconds a step, and the peak of PyTorch's allocations. Events time steps that follow each other, as in a loop."""
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.reset_peak_memory_stats()
    step(ids)
    start.record()
    for _ in range(STEPS_A_TURN):
        step(ids)
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / 1000 / STEPS_A_TURN, torch.cuda.max_memory_allocated()


def run(workload, seconds, loop):
    model, ids = make_model(workload)
    steps = make_steps(model, loop)
    measure(steps["plain"], ids)
    plain_peak, outside = measure(steps["plain"], ids)[1], outside_allocator()
    peaks = [measure(steps[name], ids)[1] for name in GUARDS for _ in range(STEPS_OF_HISTORY // STEPS_A_TURN)]
    more = max(peaks) - plain_peak + outside_allocator() - outside
    times, order, deadline = {name: [] for name in steps}, random.Random(0), time.monotonic() + seconds
    while time.monotonic() < deadline or len(times["plain"]) < 3:
        for name in order.sample(list(steps), len(steps)):
            times[name].append(measure(steps[name], ids)[0])
    return cells(workload, times) | {"more memory, both guards": f"{more / 2**20:.1f} MiB"}


def cells(workload, times):
    """Ratios of means, since health is measured in only some of the steps, and the range of the rounds."""
    plain = times["plain"]
    label = LABELS["compiled" if workload.startswith(COMPILED) else workload]
    row = {"workload": label, "plain": recording.milliseconds(statistics.mean(plain)), "rounds": len(plain)}
    for name, own in times.items():
        if name != "plain":
            ratios = [mine / theirs for mine, theirs in zip(own, plain, strict=True)]
            row[name] = f"{sum(own) / sum(plain):.3f} ({min(ratios):.3f}-{max(ratios):.3f})"
    return row


class Clock(transformers.TrainerCallback):
    def __init__(self):
        self.times = []

    def on_step_end(self, args, state, control, **_):
        if state.global_step in (STEPS_OF_HISTORY, state.max_steps):
            torch.cuda.synchronize()
            self.times.append(time.perf_counter())


def run_trainer(workload):
    """With the trainer's defaults: fused AdamW, clipping, and a wait for the loss at each step."""
    model, ids = make_model(workload)
    timed, times = 3 * STEPS_A_TURN, collections.defaultdict(list)
    rows = [{"input_ids": row, "labels": row} for row in ids.cpu()] * (STEPS_OF_HISTORY + timed)
    for name in ("plain", "guard_trainer", "plain loop", "plain loop", "guard_trainer", "plain"):
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
            arguments = transformers.TrainingArguments(
                folder,
                per_device_train_batch_size=len(ids),
                num_train_epochs=1,
                learning_rate=1e-5,
                bf16=model.dtype is torch.float32,
                save_strategy="no",
                disable_tqdm=True,
            )
            trainer = transformers.Trainer(copy.deepcopy(model), arguments, None, rows, callbacks=[clock := Clock()])
            trainer.remove_callback(transformers.PrinterCallback)
            if name == "plain loop":
                stack.enter_context(ts.guard(trainer.model, trainer.create_optimizer()))
            (guard_trainer(trainer) if name == "guard_trainer" else trainer).train()
        times[name].append((clock.times[1] - clock.times[0]) / timed)
        del trainer
        gc.collect()
    return cells(workload, times)


def main():
    workloads = ["gpt2", "llama", "launch-bound", f"{COMPILED}llama"]
    parser = recording.argument_parser(__doc__)
    parser.add_argument("--workloads", nargs="+", choices=workloads, default=workloads)
    parser.add_argument("--seconds", type=float, default=20, help="of timing, for each workload")
    parser.add_argument(
        "--loop",
        choices=["fused", "foreach", "scaler", "trainer"],
        default="fused",
        help="fused AdamW, which hides the wait; AdamW that is not fused; a GradScaler; transformers' Trainer",
    )
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    recorder = recording.Recorder(__file__, arguments.results, recording.torch_device(), "torch", "transformers")
    for workload in arguments.workloads:
        row = run_trainer(workload) if arguments.loop == "trainer" else run(workload, arguments.seconds, arguments.loop)
        recorder.row(arguments.loop, row)
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
