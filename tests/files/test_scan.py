"""`ts.scan`: finding the files, judging their tensors, and ordering checkpoints."""

import os
import pickle
import zipfile

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import tensorsan as ts
from files.stored import assert_holds, cut, faulty, healthy, refusal, rows
from tensorsan._files import counting
from tensorsan._files.scanning import Plan

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 990345061\n"


def save(path, **tensors):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors or {"w": healthy()}, path)
    return path


def dump(path, content):
    path.write_bytes(pickle.dumps(content))
    return path


@pytest.mark.parametrize(
    ("content", "why"),
    [
        (LFS, "a Git LFS pointer"),
        (b"\xef\xbb\xbf" + LFS.replace(b"\n", b"\r\n"), "a Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>404</html>", "an HTML page"),
        (b'{"error": "Access to this model is restricted"}', "text, not a checkpoint"),
        (b"", "the file is empty"),
        (b"\x40\0\0", "cut short"),
        (bytes(5000), "it starts with zeros"),
        (bytes(range(130, 250)), "not in a format that tensorsan reads"),
    ],
)
@pytest.mark.parametrize("name", ["model.safetensors", "model.bin", "model.onnx", "model.safetensors.index.json"])
def test_a_file_that_is_not_what_it_should_be(tmp_path, name, content, why):
    good = save(tmp_path / "good.safetensors")
    (path := tmp_path / name).write_bytes(content)
    for paths in ([tmp_path], [path, good]):
        if not (name.endswith(".json") and content.startswith(b"{")):
            assert refusal(*paths).startswith(f"{path}: {why}")
        report = ts.scan(*paths)
        assert (report.verdict, len(report.tensors)) == ("incomplete", 1)


def test_paths_with_nothing_to_scan(tmp_path):
    good = save(tmp_path / "good.safetensors")
    (folder := tmp_path / "notes").mkdir()
    (folder / "README.md").write_text("# A model, and nothing else")
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link.pt").symlink_to("gone")
    causes = {
        "notes": "no checkpoint is in this folder",
        "absent.md": "no such file or directory",
        "*.gguf": "no file matches this pattern",
        "pipe": "not a regular file",
        "link.pt": "a link to gone, which does not exist",
    }
    for name, why in causes.items():
        assert refusal(good, tmp_path / name) == f"{tmp_path / name}: {why}"
    assert refusal(folder / "README.md").endswith("text, not a checkpoint")
    assert refusal(dump(tmp_path / "settings.pkl", {"rate": 0.1})).endswith("it holds no tensors")
    assert "hf://owner/name" in refusal("hf://nobody")


def test_what_lies_beside_the_weights_is_passed_over(tmp_path):
    folder = save(tmp_path / "мо дель [1]" / "模型 v2").parent
    beside = {"README.md": b"<html>", "tokenizer.json": LFS, "spiece.model": LFS, "config.json": b"{}", "notes": b""}
    for name, content in beside.items():
        (folder / name).write_bytes(content)
    (folder / "._model.safetensors").write_bytes(b"\0\5\x16\7")
    dump(folder / "training_args.bin", {"rate": 0.1})
    (folder / "again").symlink_to(folder)
    assert_holds(folder, {"w": healthy()})
    assert sorted(map(os.path.basename, ts.scan(folder).scan.passed_over)) == sorted(beside)
    assert ts.scan(folder / "README.md", folder / "模型 v2", folder).verdict == "clean"
    assert len(ts.scan(folder / "模型 v2", folder, f"{tmp_path}/*/*v2").tensors) == 1


def test_a_hub_cache(tmp_path):
    blob = save(tmp_path / "blobs" / "0a1b", w=faulty())
    (snapshot := tmp_path / "snapshots" / "main").mkdir(parents=True)
    (snapshot / "model.safetensors").symlink_to(f"../../blobs/{blob.name}")
    (snapshot / "model.safetensors.index.json").write_text('{"weight_map": {"w": "model.safetensors"}}')
    assert [row.file for row in ts.scan(tmp_path).tensors] == [str(snapshot / "model.safetensors")]
    assert ts.scan(tmp_path).unchecked == ()


def test_a_file_that_shrinks_during_the_scan(tmp_path):
    path, other = save(tmp_path / "a", w=healthy((4000, 1000))), save(tmp_path / "b", v=faulty())
    plan = Plan([str(path), str(other)])
    report = plan.report(counting.count(plan.tensors, lambda *_: os.truncate(path, 4096)))
    assert [(part.what, part.why[:25]) for part in report.unchecked] == [(str(path), "it shrank during the scan")]
    assert [row.name for row in report.tensors] == ["v"]


@pytest.mark.parametrize("ranks", [2, 3, 7])
def test_ranks_share_the_bytes_and_miss_none(tmp_path, ranks):
    tensors = {"huge": faulty((5000, 1000)), **{f"small{number}": faulty(seed=number) for number in range(50)}}
    np.savez(tmp_path / "m.npz", fortran=np.asfortranarray(faulty((500, 300))))
    plan = Plan([str(save(tmp_path / "m", **tensors).parent)])
    together, shares = counting.Results({}, {}), []
    for rank in range(ranks):
        together.absorb(share := counting.count(plan.tensors, None, rank, ranks))
        shares.append(sum(tally.size for tally in share.tallies.values()))
    assert plan.report(together) == ts.scan(tmp_path)
    assert max(shares) < 1.15 * min(shares)


def test_filters_and_allow(tmp_path):
    path = save(tmp_path / "m", **{"enc.0.w": faulty(), "enc.mask": faulty(), "encore": healthy(), "w[0]": healthy()})
    assert list(rows(path, include="enc")) == ["enc.0.w", "enc.mask"]
    assert list(rows(path, include=["enc*", "w[0]"], exclude=["*.mask", "*.0"])) == ["encore", "w[0]"]
    report = ts.scan(path, allow="*mask", exclude="enc.0")
    assert (report.verdict, report.scan.filtered, len(report.tensors)) == ("clean", 1, 3)
    assert [each.module for each in report.ignored] == ["enc.mask"]
    typo = ts.scan(path, include="dec*")
    assert typo.verdict == "incomplete"
    assert typo.warnings[0].what == "the include pattern 'dec*' matches no tensor"


def test_only_matrices_of_zeros_are_warned_of(tmp_path):
    zeros = {"matrix": (3, 4), "bias": (4,), "token": (1, 1, 4), "none": (0, 3, 4)}
    report = ts.scan(save(tmp_path / "m", **{name: np.zeros(shape, "f4") for name, shape in zeros.items()}))
    assert (report.verdict, [note.tensor for note in report.warnings]) == ("clean", ["matrix"])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("target", [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_fits_warns_of_just_what_a_cast_overflows(tmp_path, target):
    edges = np.float32([448, 464, 57344, 61440, 65504, 65520, 3.3895314e38, 3.3961775e38])
    values = np.concatenate([np.nextafter(edges, 0), edges, -np.nextafter(edges, np.inf)])
    path = save(tmp_path / "m", ids=np.array([10**6]), **{str(value): np.array([1, value], "f4") for value in values})
    report = ts.scan(path, fits=target.__name__)
    assert report.verdict == "clean"
    assert {note.tensor for note in report.warnings} == set(map(str, values[~np.isfinite(values.astype(target))]))


@pytest.mark.parametrize("options", [{"fits": "int8"}, {"fits": "float17"}])
def test_a_wrong_call(tmp_path, options):
    with pytest.raises(ts.TensorsanError, match="fits"):
        ts.scan(tmp_path, **options)


def test_only_infinite_scalars_of_the_bookkeeping_are_forgiven(tmp_path):
    inf = np.array(np.inf)
    content = {
        "best_val_loss": inf,
        "callbacks": {
            "best_k_models": {"a/model.ckpt": inf},
            "kth_value": -inf,
            "current_score": np.array(np.nan),
            "scores": np.full(2, np.inf),
        },
        "state_dict": {"best_scale": inf},
        "logit_scale": inf,
        "metric_head.scale": inf,
        "loss": float("nan"),
    }
    report = ts.scan(dump(tmp_path / "m", content))
    assert {note.tensor for note in report.warnings} == {
        "best_val_loss",
        "callbacks.best_k_models.a/model.ckpt",
        "callbacks.kth_value",
        "loss",
    }
    assert len(report.findings) == 5


def verdicts(*paths):
    scan = ts.scan(*paths).scan
    return [(each.step, each.verdict) for each in scan.checkpoints], os.path.basename(scan.resume_from or "")


@pytest.mark.parametrize(
    "layout",
    [
        "checkpoint-{}/model.safetensors",
        "iter_{:07}/mp_rank_00/model.pt",
        "epoch=1-step={}.ckpt",
        "model_{}.pt",
        "{}/w",
    ],
)
def test_the_last_healthy_checkpoint(tmp_path, layout):
    for step in (900, 1000, 20000):
        last = save(tmp_path / "run" / layout.format(step))
    cut(last, 1)
    save(tmp_path / "run" / layout.format(1100), w=faulty())
    steps = [(900, "clean"), (1000, "clean"), (1100, "findings"), (20000, "incomplete")]
    for path in (tmp_path, tmp_path / "run", f"{tmp_path}/run/{layout.replace('{:07}', '{}').format('*')}"):
        assert verdicts(path) == (steps, layout.format(1000).partition("/")[0])
    assert ts.scan(tmp_path).findings[0].origin.step == 1100


def test_a_save_that_was_interrupted_is_not_resumed_from(tmp_path):
    for name in ("checkpoint-1/model", "checkpoint-1/optimizer", "checkpoint-2/model"):
        save(tmp_path / name)
    (tmp_path / "checkpoint-3").mkdir()
    assert verdicts(tmp_path) == ([(1, "clean"), (2, "incomplete"), (3, "incomplete")], "checkpoint-1")
    assert "it has no optimizer, as step 1 does" in ts.scan(tmp_path).unchecked[-1].why


def test_files_of_one_step_are_healthy_only_together(tmp_path):
    for name in ("model_1.pt", "optim_1.pt", "model_2.pt"):
        save(tmp_path / name)
    assert verdicts(tmp_path)[1] == "model_1.pt"
    save(tmp_path / "optim_2.pt", w=faulty())
    assert verdicts(tmp_path)[1] == "model_1.pt"


def test_the_step_that_a_file_records_outranks_an_epoch_in_its_name(tmp_path):
    for name, step in {"epoch=7.ckpt": 700, "last.ckpt": 750, "best.ckpt": 5}.items():
        dump(tmp_path / name, {"global_step": step, "w": healthy()})
    assert verdicts(tmp_path) == ([(5, "clean"), (700, "clean"), (750, "clean")], "last.ckpt")


def test_shards_and_ranks_are_not_steps(tmp_path):
    for name in ("model-0000{}-of-00002.safetensors", "consolidated.0{}.pth", "rng_state_{}.pth", "layer_0{}.pt"):
        for number in (1, 2):
            save(tmp_path / name.format(number))
    assert verdicts(tmp_path) == ([], "")


def test_several_runs_have_no_one_checkpoint_to_resume_from(tmp_path):
    for name in ("1/step_1", "1/step_2", "2/step_1", "2/step_3"):
        save(tmp_path / name)
    assert verdicts(tmp_path) == ([(1, "clean"), (2, "clean"), (1, "clean"), (3, "clean")], "")


def test_tensors_come_in_the_order_of_their_checkpoints(tmp_path):
    paths = [str(save(tmp_path / f"checkpoint-{step}" / "m")) for step in (500, 1000, 5000)]
    for given in ([tmp_path], [tmp_path / "*"], sorted(paths)):
        assert [row.file for row in ts.scan(*given).tensors] == paths


def test_a_trainers_checkpoint_without_its_state_is_not_resumed_from(tmp_path):
    for step in (1, 2):
        save(tmp_path / f"checkpoint-{step}" / "model.safetensors")
    (tmp_path / "checkpoint-1" / "trainer_state.json").write_text("{}")
    assert verdicts(tmp_path) == ([(1, "clean"), (2, "incomplete")], "checkpoint-1")


def test_a_link_into_a_hidden_folder_is_followed(tmp_path):
    save(tmp_path / "good")
    (tmp_path / "weights").symlink_to(save(tmp_path / ".cache" / "0a" / "m", w=faulty()).parent)
    assert [finding.origin.file for finding in ts.scan(tmp_path).findings] == [str(tmp_path / "weights" / "m")]


def test_weights_that_cannot_be_read_are_not_passed_over_for_their_names(tmp_path):
    from flax.serialization import to_bytes

    save(tmp_path / "good")
    (tmp_path / "epoch_3.out").write_text("loss 0.25, and falling")
    (tmp_path / "net.weights").write_bytes(healthy((600, 600)).tobytes())
    (tmp_path / "params").write_bytes(to_bytes({"dense": {"kernel": faulty()}}))
    (tmp_path / "checkpoint_30").touch()
    (tmp_path / "unet").symlink_to("gone")
    with zipfile.ZipFile(tmp_path / "packed", "w") as archive:
        archive.write(tmp_path / "net.weights", "inner")
    save_file({}, tmp_path / "adapter_model.safetensors")
    report = ts.scan(tmp_path)
    unread = {os.path.basename(part.what): part.why for part in report.unchecked}
    assert unread.pop("net.weights").startswith("not in a format")
    assert unread.pop("packed, inner").startswith("not in a format")
    assert unread == {
        "adapter_model.safetensors": "it holds no tensors",
        "checkpoint_30": "the file is empty",
        "unet": "a link to gone, which does not exist",
    }
    assert [finding.origin.file for finding in report.findings] == [str(tmp_path / "params")]


def test_the_index_of_keras_shards(tmp_path):
    save(tmp_path / "a")
    (index := tmp_path / "m.weights.json").write_text('{"weight_map": {"/layers/dense/vars": ["a", "b"]}}')
    assert refusal(index) == f"{tmp_path / 'b'}: a missing shard of m.weights.json"
    save(tmp_path / "b")
    assert ts.scan(index).verdict == "clean"


@pytest.mark.parametrize(
    ("names", "resume"),
    [
        (["checkpoint-1", "checkpoint-2", "tmp-checkpoint-3"], "checkpoint-2"),
        (["step_1.pt", "step_2.pt.tmp"], "step_1.pt"),
        (["tmp_step_1.pt", "tmp_step_2.pt"], "tmp_step_2.pt"),
        (["epoch_1_step_900.pt", "epoch_2_step_800.pt", "epoch_10_step_100.pt"], "epoch_10_step_100.pt"),
    ],
)
def test_which_name_is_the_last(tmp_path, names, resume):
    for name in names:
        save(tmp_path / name)
    assert verdicts(tmp_path)[1] == resume
