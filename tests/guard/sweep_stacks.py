"""Every stack in every form of the guard, on two real ranks. It runs only when it is named, and takes some minutes."""

import pytest

from guard import stack_checks

DEEPSPEED = [
    *(f"zero{stage}{more}" for stage in range(4) for more in ("", " bfloat16 accumulating", " float16")),
    *("zero1 accumulating", "zero2 float16 accumulating", "zero3 float16 accumulating", "zero3 autocast"),
    *("zero1 bfloat16 wide accumulating", "zero2 bfloat16 wide accumulating"),
    *("zero2 bfloat16 unwrapped", "zero3 unwrapped", "zero1 offloaded float16", "zero2 offloaded"),
    "zero3 offloaded bfloat16 accumulating",
]
PYTORCH = [
    *("ddp", "ddp accumulating", "fsdp2", "fsdp2 accumulating", "fsdp2 bfloat16 accumulating"),
    *(f"fsdp1{flat}{more}" for flat in ("", " flat") for more in ("", " accumulating", " bfloat16", " float16")),
    *("fsdp1 float16 accumulating", "fsdp1 frozen accumulating"),
]
ACCELERATE = [f"accelerate{more}" for more in ("", " accumulating", " bfloat16 accumulating", " float16 accumulating")]
OPTIMIZERS = "Adam", "AdamW", "AdEMAMix", "Adagrad", "LAMB", "LARS", "Lion", "RMSprop", "SGD", "PagedAdamW"
BITSANDBYTES = ["bitsandbytes AdamW32bit", *(f"bitsandbytes {name}8bit" for name in OPTIMIZERS)]


def cases(functions, names):
    return [f"{function}: {name}" for function in functions.split() for name in names]


STACKS = {"deepspeed": DEEPSPEED, "pytorch": PYTORCH, "accelerate": ACCELERATE, "bitsandbytes": BITSANDBYTES}
LAUNCHES = {library: cases("healthy faults", names) for library, names in STACKS.items()} | {
    "more": [
        # First, since the guards of earlier cases live on, and their weights have the same keys.
        *cases("gathered", ["fsdp1", "fsdp2"]),
        *cases("raising", ["ddp", "fsdp1", "fsdp2", "accelerate", "zero0", "zero1 accumulating", "zero2", "zero3"]),
        *cases("masks", [f"{name} accumulating" for name in ("ddp", "fsdp1", "fsdp1 flat", "fsdp2", "zero2", "zero3")]),
        *cases("inference", ["fsdp1", "fsdp1 flat", "fsdp2", "zero3"]),
        *cases("collapse", [f"{name} float16" for name in ("fsdp1", "zero0", "zero2", "zero3")]),
        *cases("harm resumed", ["zero0", "zero1", "zero2 bfloat16", "zero3"]),
        *cases("stalled", [f"{name} unclipped" for name in DEEPSPEED if " float16" not in name]),
        *cases("frozen", [name for name in DEEPSPEED if not name.startswith("zero0")]),
        "refusal: zero2 unmanaged",
    ],
    # By itself, since it leaves Accelerate set up for DeepSpeed.
    "transformers": cases("trainer", ["zero1", "zero2", "zero3"]),
}


@pytest.mark.parametrize("launch", LAUNCHES)
def test_in_the_program(launch, tmp_path, subtests):
    results = stack_checks.launch(tmp_path, LAUNCHES[launch])
    for case in LAUNCHES[launch]:
        with subtests.test(case):
            stack_checks.check(results, case)


@pytest.mark.parametrize("library", STACKS)
def test_under_run_with_guard(library, tmp_path_factory, subtests):
    names = STACKS[library]
    plain = stack_checks.launch(tmp_path_factory.mktemp("plain"), cases("good_batches", names))
    guarded = stack_checks.launch_under_run(tmp_path_factory.mktemp("guarded"), cases("all_batches", names))
    for name in names:
        with subtests.test(name):
            stack_checks.check_under_run(name, plain[f"good_batches: {name}"], guarded[f"all_batches: {name}"])
