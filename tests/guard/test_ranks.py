"""Real ranks under torchrun, with a fault on the last of them."""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import tensorsan as ts
from commands import call
from guard.training import mark_of
from pytorch.test_ranks import torchrun
from tensorsan._guard.torch.ranks import ManyRanks

WORLDS = {"2 ranks": (2, "cpu", "trainers", "kill"), "4 ranks": (4, "cpu"), "nccl": (1, "cuda")}
each_way = pytest.mark.parametrize("way", ["ddp", "fsdp"])


@pytest.fixture(scope="module", params=["2 ranks", "4 ranks", pytest.param("nccl", marks=pytest.mark.gpu)])
def world(request, tmp_path_factory):
    (size, *arguments), folder = WORLDS[request.param], tmp_path_factory.mktemp("ranks")
    program = Path(__file__).with_name("ranks.py")
    variables = {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = call(*torchrun(size), program, *arguments, cwd=folder, **variables)
    assert len(list(folder.glob("*.json"))) == size, done.stderr
    results = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(size)]
    return SimpleNamespace(size=size, folder=folder, done=done, results=results, kills="kill" in arguments)


def agreed(world, case):
    first, *others = (result[case] for result in world.results)
    assert all(other == first for other in others)
    assert (first["raised at"], first["dropped"], first["as if never seen"]) == (2, [2], True)
    (finding,) = ts.Report.from_json(first["report"]).findings
    return finding


@each_way
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_all_ranks_name_the_rank_of_the_birth(world, way, phase):
    finding, last = agreed(world, f"{way} {phase}"), world.size - 1
    assert (mark_of(finding), finding.origin.phase, finding.origin.step, finding.origin.rank) == (phase, phase, 2, last)
    (folder,) = (world.folder / f"{way}-{phase}").iterdir()
    assert folder.name == f"step-000002-rank-{last}" and (folder / "operands.pt").exists()


@each_way
def test_no_rank_replays_if_one_cannot(world, way):
    finding = agreed(world, f"{way} in place")
    assert finding.origin.op is None and "changes x in place" in finding.explanation


@each_way
def test_healthy_step_sends_one_float(world, way):
    assert [result[way] for result in world.results] == [[4]] * world.size


def test_spike_under_ddp_has_its_layer_unless_the_model_needs_the_other_ranks(world):
    for result in world.results:
        assert result["spike"] == [[12, world.size - 1, "module.0", "row 1 of 4"]]
        assert result["spike with a collective"] == [[12, world.size - 1, None, "row 1 of 4"]]


def test_trainers_skip_together(world):
    expected = {"as if never seen": [True, True], "origins": [["aten.div", 1, 1], ["aten.sqrt", 1, 1]]}
    assert [result.get("trainers") for result in world.results] == [expected if world.size == 2 else None] * world.size


def test_trainers_refuse_harmed_checkpoints_together(world):
    left = ["checkpoint-2", "step=2.ckpt"]
    expected = [[[0, 0, left, alone], [1, 1, left, None]] for alone in (0, None)]
    found = [result.get("harmed trainers") for result in world.results]
    assert found == (expected if world.size == 2 else [None] * world.size)


def test_distributed_checkpoint_with_one_harmed_shard_is_refused_on_every_rank(world):
    assert [result["sharded save"] for result in world.results] == [[[world.size - 1, "NumericsError"]]] * world.size
    assert not list(world.folder.glob("sharded/*"))


@pytest.mark.parametrize(("devices", "expected"), [(["cpu", "cuda:1"], "cuda:1"), (["cpu"], "cuda:0")])
def test_collectives_run_on_the_models_gpu(monkeypatch, devices, expected):
    """No test machine has two GPUs, so the process group and the accelerator are stand-ins."""
    zeros = torch.zeros
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda group: 2)
    monkeypatch.setattr(torch.distributed, "get_backend", lambda group: "nccl")
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch, "zeros", lambda *args, pin_memory, **kwargs: zeros(*args, **kwargs))
    assert str(ManyRanks(None, map(torch.device, devices))._device) == expected


def test_rank_that_is_killed_ends_the_others_with_a_message(world):
    assert bool(world.done.returncode) == ("rank 0 lost touch with the other ranks" in world.done.stderr) == world.kills
