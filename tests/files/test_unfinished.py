"""A save that did not finish is never healthy, and one that did is never called unfinished."""

import io
import json
import os
import shutil

import numpy as np
import pytest
import torch

import tensorsan as ts
from files.stored import write_tar
from tensorsan._render.html import html_page


def saved(content):
    torch.save(content, file := io.BytesIO())
    return file.getvalue()


def weights(rows=8):
    return saved({"l.weight": torch.ones(rows, 8)})


MODEL, RANDOM = weights(), saved({"cpu": torch.ones(8, dtype=torch.uint8)})


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def steps(*each, name="step_{}"):
    return {f"{name.format(at)}/{file}": data for at, files in enumerate(each, 1) for file, data in files.items()}


def ranks(name, numbers, content=MODEL):
    return {name.format(number): content for number in numbers}


def assert_unfinished(report, why):
    assert report.verdict == "incomplete"
    assert [why in part.why for part in report.unchecked] == [True], report.unchecked
    assert str(report).startswith("Incomplete")


M = {"model.pt": MODEL}
TWO = {"model.pt": saved({"a.weight": torch.ones(2, 2), "b.weight": torch.ones(2, 2)})}
ONE = {"model.pt": saved({"a.weight": torch.ones(2, 2)})}
TRAINER = {"training_args.bin": saved({}), "trainer_state.json": b"{}", "optimizer.pt": MODEL}
PLACEHOLDERS = saved({"l.weight": torch.ones(0), "l.bias": torch.ones(2)})
ZERO = "zero_pp_rank_{}_mp_rank_00_optim_states.pt"
UNFINISHED = {
    "two of four ranks": (steps(ranks(ZERO, range(4)), ranks(ZERO, range(2))), "it has 2 of the 4 files"),
    "ranks' folders": (steps(*(ranks("mp_rank_0{}/m.pt", range(n)) for n in (2, 1))), "it has 1 of the 2 files"),
    "ranks side by side": (ranks("step_1_rank{}.pt", range(2)) | {"step_2_rank0.pt": MODEL}, "it has 1 of the 2"),
    "a gap side by side": (ranks("step_1_rank{}.pt", (0, 1)) | ranks("step_2_rank{}.pt", (0, 2)), "step_2_rank1.pt"),
    "a random state": (steps(*(M | ranks("rng_state_{}.pth", range(n), RANDOM) for n in (2, 1))), "1 of the 2"),
    "no optimizer": (steps(M | {"optimizer.pt": MODEL}, M), "it has no optimizer.pt, as step 1 does"),
    "an empty optimizer": (steps(M | {"optimizer.pt": MODEL}, M | {"optimizer.pt": saved({})}), "holds no values"),
    "weights of no size": (steps(M, {"model.pt": weights(0)}), "holds no values"),
    "an empty dict": ({"step_1.pt": MODEL, "step_2.pt": saved({})}, "it holds no values"),
    "an empty state": (steps(*(M | {"trainer_state.json": s} for s in (b"{}", b""))), "the file is empty"),
    "half a state": (steps(*(M | {"trainer_state.json": s} for s in (b"{}", b'{"a": ['))), "cut short or wrong"),
    "other JSON": (steps(*(M | {"loader.json": s} for s in (b"{}", b"\0\0"))), "loader.json is not valid JSON"),
    "empty YAML": (steps(*(M | {"train.yaml": s} for s in (b"a: 1", b""))), "train.yaml is empty"),
    "a marker": (steps(M | {"_SUCCESS": b""}, M), "it has no _SUCCESS"),
    "a temporary file": (steps(M, M | {"optimizer.pt.tmp": MODEL}), "a temporary name"),
    "rsync's name": ({"step_1.pt": MODEL, ".step_2.pt.Xy12ab": MODEL}, "a temporary name"),
    "a weight": (steps(TWO, ONE), "it lacks the weight b.weight, which step 1 has"),
    "the model": (steps(M | TRAINER, TRAINER), "it has no model.pt"),
    "what a callback adds": (steps(*[M | TRAINER | {"head.pt": MODEL}] * 2, M | TRAINER), "it has no head.pt"),
    "beside a whole copy": (
        steps(M | {"optimizer.pt": MODEL}, M) | {"step_2-old/optimizer.pt": MODEL, "step_2-old/model.pt": MODEL},
        "it has no optimizer.pt",
    ),
    "NeMo with parallel ranks": (
        ranks("mp_rank_00/m--step={}.ckpt", (1, 2)) | {"m--step=2-unfinished": b""},
        "NeMo has not removed m--step=2-unfinished",
    ),
    "NeMo": (steps(M, M) | {"step_2-unfinished": b""}, "NeMo has not removed step_2-unfinished"),
    "Megatron": (steps(M, M, name="iter_{:07}") | {"latest_checkpointed_iteration.txt": b"1\n"}, "still says 1"),
    "DeepSpeed": (steps(M, M, name="global_step{}") | {"latest": b"global_step1"}, "still says global_step1"),
}


@pytest.mark.parametrize("case", UNFINISHED)
def test_the_last_save_did_not_finish(tmp_path, case):
    files, why = UNFINISHED[case]
    assert_unfinished(report := ts.scan(write(tmp_path, files)), why)
    last = report.scan.checkpoints[-1].step
    assert (last, "incomplete") in {(each.step, each.verdict) for each in report.scan.checkpoints}
    assert [each.step for each in report.scan.checkpoints if each.path == report.scan.resume_from] == [last - 1]


ALONE = {
    "a gap": (ranks(ZERO, (0, 1, 3)), ZERO.format(2)),
    "no first rank": (ranks("mp_rank_0{}/m.pt", (1,)), "mp_rank_00"),
    "verl": (ranks("model_world_size_4_rank_{}.pt", (0, 1)), "model_world_size_4_rank_2.pt and 1 more"),
    "ZeRO": (ranks(ZERO, (0, 1), saved({"state": {"partition_count": [3], "w": torch.ones(2)}})), ZERO.format(2)),
    "the Trainer's last file": (M | {"training_args.bin": saved({})}, "it has no trainer_state.json"),
    "the Trainer's weights": (TRAINER, "the Trainer's state, but no weights"),
    "an empty adapter": (TRAINER | {"adapter_model.bin": saved({})}, "the Trainer's state, but no weights"),
    "weights that were not gathered": ({"model.pt": PLACEHOLDERS}, "l.weight has the shape [0]"),
    "a pipeline's rank": (ranks("mp_rank_00_00{}/m.pt", (0, 2)), "mp_rank_00_001"),
    "a config": (M | {"config.json": b""}, "the file is empty"),
    "a tracker": ({"global_step3/m.pt": MODEL, "latest": b""}, "the file is empty"),
    "a temporary folder": ({"tmp-checkpoint-3/m.pt": MODEL}, "a temporary name"),
}


@pytest.mark.parametrize("case", ALONE)
def test_a_checkpoint_shows_by_itself_that_it_is_unfinished(tmp_path, monkeypatch, case):
    files, why = ALONE[case]
    folder = write(tmp_path / "checkpoint-5", files)
    monkeypatch.chdir(folder)
    for path in (tmp_path, folder, "."):
        assert_unfinished(ts.scan(path), why)


@pytest.mark.parametrize("top", ["", "checkpoint-5/"])
@pytest.mark.parametrize("case", [*ALONE, "NeMo", "NeMo with parallel ranks", "Megatron", "DeepSpeed"])
def test_it_shows_that_inside_a_tar_too(tmp_path, case, top):
    files, why = (ALONE | UNFINISHED)[case]
    tar = write_tar(tmp_path / "checkpoint-5.tar", {top + name: content for name, content in files.items()})
    assert_unfinished(ts.scan(tar), why)


@pytest.mark.parametrize("case", ["two of four ranks", "no optimizer", "a weight", "ranks side by side"])
def test_a_run_in_a_tar_is_not_called_healthy(tmp_path, case):
    assert_unfinished(ts.scan(write_tar(tmp_path / "run.tar", UNFINISHED[case][0])), "several steps")


def test_a_whole_checkpoint_in_a_tar_is_healthy(tmp_path):
    files = M | TRAINER | ranks(ZERO, range(3)) | {"global_step3/m.pt": MODEL, "latest": b"global_step3"}
    assert ts.scan(write_tar(tmp_path / "checkpoint-5.tar", files)).verdict == "clean"


FINISHED = {
    "fewer ranks share the values": steps(
        ranks(ZERO, range(4)) | ranks("rng_state_{}.pth", range(4), RANDOM),
        ranks(ZERO, range(2), weights(16)) | ranks("rng_state_{}.pth", range(2), RANDOM),
    ),
    "more ranks do": steps(ranks(ZERO, range(2), weights(16)), ranks(ZERO, range(4))),
    "fewer ranks for good": steps(*(M | ranks("rng_state_{}.pth", range(n), RANDOM) for n in (4, 2, 2))),
    "old optimizers were removed": steps(M, M | {"optimizer.pt": MODEL}),
    "one was exported": steps(M | {"merged/model.bin": MODEL}, M, M),
    "one of two was exported": steps(M | TRAINER | {"merged/model.bin": MODEL}, M | TRAINER),
    "the earlier ones were converted": steps(*[M | {"model.gguf": MODEL}] * 2, M),
    "a merged copy": steps(*[M | TRAINER] * 3) | {"step_2-merged/model.pt": MODEL},
    "NeMo's last": steps(M, M, M, name="m--step={}.ckpt") | {"m--step=2-last.ckpt/model.pt": MODEL},
    "the last was packed": steps(M | {"config.json": b"{}"}) | {"step_2.zip": MODEL},
    "a layer was dropped for good": steps(TWO, ONE, ONE),
    "ZeRO's own placeholders": steps(*[{"zero_pp_rank_0_mp_rank_00_model_states.pt": PLACEHOLDERS}] * 2),
    "scores of each step": steps(M, M) | ranks("eval/checkpoint-{}/scores.json", (1, 2), b"{}"),
    "a project's own files": steps(M, M) | {"config.json": b"// rate\n{}", "src/step2_clean/run.py": b"pass"},
    "numbered data": steps(M, M) | ranks("data/{}/x.pt", (0, 1), RANDOM) | {"data/2/y.pt": RANDOM},
    "Keras' names": ranks("model.0{}-0.57.keras", (1, 2)),
    "Keras' other names": ranks("cp-000{}.weights.h5", (1, 2)),
    "LoRA's ranks": steps(*[ranks("lora_rank_{}.pt", (1, 4, 16))] * 2),
    "logs": steps(*(M | {"log.json": b"{}\n{}\n", "train.log": log} for log in (b"text", b""))),
    "metrics of each step": ranks("step_{}.pt", (1, 2)) | ranks("metrics_step_{}.pkl", (1, 2), saved({"loss": 1.0})),
    "a tracker": steps(M, M, name="global_step{}") | {"latest": b"global_step2"},
    "a history of NaN": steps(*[M | {"trainer_state.json": b'{"log_history": [{"learning_rate": NaN}]}'}] * 2),
}


@pytest.mark.parametrize("case", FINISHED)
def test_a_run_whose_saves_differ_for_a_good_reason(tmp_path, case):
    report = ts.scan(write(tmp_path, FINISHED[case]))
    assert str(report).startswith("Healthy"), str(report)
    assert report.scan.resume_from == report.scan.checkpoints[-1].path


def test_a_copy_is_not_the_one_to_resume_from(tmp_path):
    report = ts.scan(write(tmp_path, steps(*[M | TRAINER] * 2) | {"merged-step_2/model.pt": MODEL}))
    assert (report.verdict, report.scan.resume_from) == ("clean", str(tmp_path / "step_2"))


def test_a_norm_that_became_zero(tmp_path):
    def state(norm):
        return {"m.pt": saved({"l.weight": torch.ones(2, 2), "norm.weight": norm, "loss_weight": norm.clone()})}

    report = ts.scan(write(tmp_path, steps(state(torch.ones(4)), state(torch.zeros(4)))))
    assert [(found.origin.tensor, found.cause) for found in report.findings] == [("norm.weight", "zero_weight")]


def test_a_setting_in_a_tar(tmp_path):
    write_tar(tmp_path / "run.tar", M | {"config.json": b'{"learning_rate": NaN}'})
    assert [found.cause for found in ts.scan(tmp_path).findings] == ["bad_setting"]


def test_orbax_items(tmp_path):
    import orbax.checkpoint as ocp

    arrays = ocp.args.StandardSave({"w": np.ones((8, 8), "f4")})
    with ocp.CheckpointManager(tmp_path, options=ocp.CheckpointManagerOptions(best_fn=len)) as manager:
        manager.save(1, args=ocp.args.Composite(params=arrays, opt=arrays, data=ocp.args.JsonSave({"at": 1})))
    shutil.rmtree(tmp_path / "1" / "opt")
    assert ts.scan(tmp_path).verdict == "clean"
    for name in ("data/metadata", "params/_METADATA"):
        content = (path := tmp_path / "1" / name).read_bytes()
        path.unlink()
        assert_unfinished(ts.scan(tmp_path), f"Orbax cannot restore its {name}")
        path.write_bytes(content[:-2])
        assert_unfinished(ts.scan(tmp_path), "cut short or wrong")
        path.write_bytes(content)


def test_a_later_step_shows_that_the_first_lacks_a_rank(tmp_path):
    bad = saved({"l.weight": torch.full((8, 8), torch.nan)})
    report = ts.scan(write(tmp_path, steps(ranks(ZERO, range(2)), ranks(ZERO, range(4), bad))))
    assert [each.verdict for each in report.scan.checkpoints] == ["incomplete", "findings"]
    assert "None of them is healthy" in html_page(report)


def test_one_file_that_is_named_is_judged_by_itself(tmp_path):
    write(tmp_path, {"model.pt.tmp": MODEL, "mp_rank_03.pt": MODEL, "config.json": b""})
    assert [ts.scan(tmp_path / name).verdict for name in ("model.pt.tmp", "mp_rank_03.pt")] == ["clean", "clean"]


@pytest.mark.parametrize("stop", ["before the time is noted", "before the file is written"])
def test_orbax_on_a_bucket(tmp_path, stop):
    import orbax.checkpoint as ocp
    from orbax.checkpoint._src.path.atomicity import CommitFileTemporaryPath

    options = ocp.CheckpointManagerOptions(
        temporary_path_class=CommitFileTemporaryPath, enable_async_checkpointing=False
    )
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        for step in (100, 200):
            manager.save(step, args=ocp.args.StandardSave({"w": np.ones((8, 8), "f4")}))
    assert ts.scan(tmp_path).scan.resume_from == str(tmp_path / "200")
    os.remove(tmp_path / "200" / "commit_success.txt")
    if stop == "before the time is noted":
        (tmp_path / "200" / "default" / "commit_success.txt").unlink(missing_ok=True)
        metadata = tmp_path / "200" / "_CHECKPOINT_METADATA"
        metadata.write_text(json.dumps(json.loads(metadata.read_text()) | {"commit_timestamp_nsecs": None}))
    for path in (tmp_path, tmp_path / "200", tmp_path / "200" / "default"):
        assert_unfinished(ts.scan(path), "commit_success.txt")
    assert ts.scan(tmp_path).scan.resume_from == str(tmp_path / "100")
    assert ocp.CheckpointManager(tmp_path, options=options).latest_step() == 100
