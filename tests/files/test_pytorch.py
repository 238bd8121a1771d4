"""PyTorch's files and other pickles, of which nothing is ever run."""

import argparse
import io
import pickle
import sys
import zipfile

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import tensorsan as ts
from files.stored import assert_holds, cut, expected, faulty, healthy, observed, refusal, rows

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def legacy(content, path):
    torch.save(content, path, _use_new_zipfile_serialization=False)


def deflated(content, path):
    torch.save(content, buffer := io.BytesIO())
    with zipfile.ZipFile(buffer) as source, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            target.writestr(name, source.read(name))


def plain(content, path):
    path.write_bytes(pickle.dumps(content))


def bad(*arguments):
    return torch.from_numpy(faulty(*arguments))


@pytest.mark.parametrize("save", [torch.save, legacy, deflated, plain])
def test_views_are_scanned_and_not_their_storages(tmp_path, save):
    base, large = bad(), bad((900, 700))
    tensors = {
        "whole": base,
        "tied": base,
        "clean_part": base[:2],
        "transposed": base.T,
        "stepped": base[1::2, 1::3],
        "expanded": base[4].expand(3, 8),
        "negated": torch._neg_view(base),
        "large_transposed": large.T,
        "large_stepped": large[::2, 1::3],
        "windows": base.flatten().unfold(0, 5, 2),
        "half": base.half(),
        "brain": nn.Parameter(base.bfloat16()),
        "ints": torch.arange(5, dtype=torch.int8),
        "empty": base[:0],
    }
    save(tensors, tmp_path / "m")
    assert_holds(tmp_path / "m", {name: t.detach().double().resolve_neg().numpy() for name, t in tensors.items()})


def test_newer_and_stranger_tensors(tmp_path):
    quantized = torch.quantize_per_channel(torch.ones(2, 2), torch.ones(2), torch.zeros(2).long(), 0, torch.qint8)
    quantized.q_per_channel_scales()[1] = torch.nan
    tagged = bad()
    tagged.extra = bad()
    content = {
        "fp8": bad().to(torch.float8_e5m2),
        "fp4": torch.full((2, 3), 0x70, dtype=torch.uint8).view(torch.float4_e2m1fn_x2),
        "complex": torch.complex(torch.ones(6, 8), bad()),
        "coo": bad().to_sparse(),
        "csr": bad().to_sparse_csr(),
        "nested": torch.nested.nested_tensor([torch.ones(2), bad((6,))]),
        "quantized": quantized,
        "tagged": tagged,
        "storage": bad().storage(),
    }
    torch.save(content, tmp_path / "m")
    found = rows(tmp_path / "m")
    names = {"fp8", "complex", "coo.values", "csr.values", "quantized.scale", "tagged", "tagged.extra", "storage"}
    assert {finding.origin.tensor for finding in ts.scan(tmp_path).findings} == {*names, "nested"}
    assert observed(found["fp8"]) == expected(content["fp8"].float())
    assert (found["fp4"].shape, found["fp4"].zero, found["fp4"].max_abs) == ((2, 6), 6, 6.0)


def test_a_meta_tensor_is_not_called_clean(tmp_path):
    torch.save({"w": torch.ones(2, device="meta")}, tmp_path / "m")
    assert "w: it was saved from the meta device" in refusal(tmp_path / "m")


def test_big_endian(tmp_path):
    torch.save({"w": torch.from_numpy(faulty().byteswap())}, buffer := io.BytesIO())
    with zipfile.ZipFile(buffer) as source, zipfile.ZipFile(tmp_path / "m", "w") as target:
        for name in source.namelist():
            target.writestr(name, b"big" if name.endswith("byteorder") else source.read(name))
    assert_holds(tmp_path / "m", {"w": torch.load(tmp_path / "m")["w"].numpy()})
    assert rows(tmp_path / "m")["w"].nan == 1


@pytest.mark.parametrize("save", [torch.save, legacy, lambda model, path: torch.jit.script(model).save(path)])
def test_a_whole_module_has_the_names_of_its_state_dict(tmp_path, save):
    model = nn.Sequential(nn.Linear(2, 3), nn.Sequential(nn.BatchNorm1d(3)))
    model[1][0].running_var[2] = torch.nan
    save(model, tmp_path / "m")
    assert_holds(tmp_path / "m", {name: tensor.numpy() for name, tensor in model.state_dict().items()})


def test_a_lightning_checkpoint_with_its_optimizer_and_bookkeeping(tmp_path):
    import lightning
    from lightning.pytorch.callbacks import EarlyStopping

    class Model(lightning.LightningModule):
        def __init__(self, settings):
            super().__init__()
            self.save_hyperparameters()
            self.layer = nn.Linear(2, 2)

        def training_step(self, batch):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    trainer = lightning.Trainer(max_steps=1, callbacks=[EarlyStopping("loss", strict=False)], **quiet)
    trainer.fit(model := Model(argparse.Namespace(clip=float("inf"))), torch.utils.data.DataLoader(torch.ones(1, 2)))
    trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    with pytest.raises(pickle.UnpicklingError):
        torch.load(path, weights_only=True)
    report = ts.scan(path)
    assert report.verdict == "clean"
    assert sorted(note.tensor.rpartition(".")[2] for note in report.warnings) == ["best_score", "clip"]

    trainer.optimizers[0].state[model.layer.weight]["exp_avg_sq"][1, 0] = torch.inf
    trainer.save_checkpoint(path)
    (finding,) = ts.scan(path).findings
    assert (finding.origin.tensor, finding.values.first_bad) == ("optimizer_states.0.state.0.exp_avg_sq", (1, 0))


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_numpy_inside_a_pickle(tmp_path, protocol):
    arrays = {
        "small": faulty(),
        "large": faulty((600, 700)),
        "fortran": np.asfortranarray(faulty()),
        "swapped": faulty().astype(">f8"),
        "brain": faulty(dtype=ml_dtypes.bfloat16),
        "empty": np.ones(0),
    }
    record = np.zeros(3, [("id", "U2"), ("x", "f4", 2)])
    record["x"][1, 1] = np.nan
    others = {"record": record, "boxed": np.array([faulty(), None], object), "best": np.float32("inf")}
    (path := tmp_path / "m").write_bytes(pickle.dumps({**arrays, **others, "set": {1, frozenset("a")}}, protocol))
    assert_holds(path, {**arrays, "record.x": record["x"], "boxed.0": faulty()})
    assert [note.tensor for note in ts.scan(path).warnings] == ["best"]


def test_a_file_inside_an_objects_state(tmp_path):
    torch.save({"scale": bad()}, buffer := io.BytesIO())
    torch.save({"_extra_state": buffer}, tmp_path / "m")
    assert [finding.origin.tensor for finding in ts.scan(tmp_path).findings] == ["_extra_state.0.scale"]


def test_the_last_of_two_zips_is_not_taken_for_the_file(tmp_path):
    with open(tmp_path / "m", "wb") as file:
        torch.save({"w": bad()}, file)
        torch.save({"w": torch.ones(2)}, file)
    assert ts.scan(tmp_path / "m").unchecked


def test_a_zipped_folder_with_a_data_pkl_is_not_taken_for_pytorch_s(tmp_path):
    np.save(buffer := io.BytesIO(), faulty())
    with zipfile.ZipFile(tmp_path / "m", "w") as archive:
        archive.writestr("run/data.pkl", pickle.dumps(healthy()))
        archive.writestr("run/w.npy", buffer.getvalue())
    assert_holds(tmp_path / "m", {"run/data.pkl": healthy(), "run/w": faulty()})


def test_nothing_that_a_pickle_names_is_imported_or_called(tmp_path, monkeypatch):
    class Caller:
        def __reduce__(self):
            return open, (str(tmp_path / "called"), "w"), {"weight": bad()}

    torch.save({"model": Caller()}, tmp_path / "a.pt")
    (tmp_path / "named_by_a_pickle.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "b.pkl").write_bytes(b"\x80\x02cnamed_by_a_pickle\nmain\n)R.")
    assert list(rows(tmp_path)) == ["model.weight"]
    assert not (tmp_path / "called").exists()
    assert "named_by_a_pickle" not in sys.modules


@pytest.mark.parametrize(
    ("offset", "shape", "strides", "why"),
    [
        (1, (4,), (1,), "reaches 4 bytes past its storage"),
        (0, (2,), (2**40,), "past its storage"),
        (3, (4,), (-1,), "no length"),
        (-1, (1,), (1,), "starts before its storage"),
        (0.5, (1,), (1,), "offset is no number"),
        (0, (2**50, 2**50), (0, 0), "no tensor has the shape"),
        (0, (2, 2), (1,), "no tensor has the shape"),
    ],
)
def test_no_offset_or_stride_leaves_its_storage(tmp_path, offset, shape, strides, why):
    class Forged:
        def __reduce__(self):
            return torch._utils._rebuild_tensor_v2, (torch.ones(4).storage(), offset, shape, strides, False, {})

    torch.save({"w": Forged(), "other": torch.ones(1000)}, tmp_path / "m")
    assert why in refusal(tmp_path / "m")
    assert [row.name for row in ts.scan(tmp_path).tensors] == ["other"]


def test_a_truncated_file_says_how_much_is_missing(tmp_path):
    content = {"a": torch.ones(50_000), "b": torch.ones(50_000)}
    legacy(content, path := tmp_path / "m")
    assert refusal(cut(path, 1234)).endswith("cut short: 1,234 bytes are missing")
    torch.save(content, path)
    least = refusal(cut(path, 300_000)).partition("cut short: at least ")[2].split()[0]
    assert 298_000 < int(least.replace(",", "")) <= 300_000


@pytest.mark.parametrize("compressed", [False, True])
def test_a_distributed_checkpoint(tmp_path, compressed):
    from torch.distributed.checkpoint._extension import ZStandard

    state = {"model": {"w": bad(), "b": torch.ones(3), "none": torch.ones(0)}, "best": float("inf"), "step": 3}
    writer = dcp.FileSystemWriter(tmp_path, thread_count=2, _extensions=[ZStandard()] if compressed else None)
    dcp.save(state, storage_writer=writer, no_dist=True)
    assert_holds(tmp_path, {"model.w": faulty(), "model.b": np.ones(3), "model.none": np.ones(0)})
    assert [note.tensor for note in ts.scan(tmp_path).warnings] == ["best"]


def test_a_distributed_checkpoint_that_is_not_whole(tmp_path):
    dcp.save({"a": torch.from_numpy(healthy()), "b": bad()}, checkpoint_id=tmp_path, no_dist=True)
    shard = cut(tmp_path / "__0_0.distcp", 7)
    first = ts.scan(tmp_path).unchecked[0]
    assert (first.what, first.why) == (f"{tmp_path}, {shard.name}", "cut short: 7 bytes are missing")
    assert len(ts.scan(tmp_path).tensors) == 1
    shard.rename(tmp_path / "other.distcp")
    assert ts.scan(tmp_path).unchecked[0].why == "a missing shard"
    (tmp_path / ".metadata").unlink()
    assert "has no .metadata" in refusal(tmp_path)


def test_each_copy_of_ranks_that_save_alone_is_scanned(tmp_path):
    for rank, tensor in enumerate([bad(), torch.ones(6, 8)]):
        dcp.save({"w": tensor}, checkpoint_id=(alone := tmp_path / "alone"), no_dist=True)
        index = (alone / ".metadata").read_bytes().replace(b"__0_0", b"__%d_0" % rank)
        (tmp_path / f"__{rank}.metadata").write_bytes(index)
        (alone / "__0_0.distcp").rename(tmp_path / f"__{rank}_0.distcp")
        (alone / ".metadata").unlink()
    assert_holds(tmp_path, {"w": faulty(), "w.copy2": np.ones((6, 8))})
    (tmp_path / "__0.metadata").unlink()
    assert refusal(tmp_path).endswith("__0_0.distcp: its rank wrote no metadata: the save did not finish")


@pytest.mark.parametrize("around", [lambda inner: {"ok": torch.ones(2), "f": inner}, lambda inner: [inner]])
def test_a_state_that_a_function_sets(tmp_path, around):
    class Closure:
        """Pickled as cloudpickle does a function."""

        def __reduce__(self):
            return object, (), {"w": bad()}, None, None, print

    torch.save(around(Closure()), tmp_path / "m")
    assert [finding.values.first_bad for finding in ts.scan(tmp_path).findings] == [(4, 0)]


def test_a_pickle_or_an_array_kept_as_bytes(tmp_path):
    np.save(buffer := io.BytesIO(), faulty())
    content = {"a": pickle.dumps({"w": faulty()}), "b": buffer.getvalue(), "noise": b"\x80\x04" + bytes(range(99))}
    torch.save(content, tmp_path / "m")
    assert_holds(tmp_path / "m", {"a.w": faulty(), "b": faulty()})


def test_a_shared_module_goes_by_each_of_its_names(tmp_path):
    shared = nn.Linear(8, 6)
    shared.weight.data = bad()
    torch.save(model := nn.ModuleDict({"encoder": shared, "decoder": shared}), tmp_path / "m")
    assert_holds(tmp_path / "m", {name: tensor.numpy() for name, tensor in model.state_dict().items()})
    assert ts.scan(tmp_path, exclude="encoder").verdict == "findings"


def test_many_tensors_of_every_size_and_rank(tmp_path):
    """Past the first 256 entries of its memo, a pickle's tensors are matched whole."""
    base, rng, tensors = bad((70_000,)), np.random.default_rng(0), {}
    for number in range(120):
        shape = rng.integers(1, 5, number % 7).tolist() if number % 10 else [40, 41]
        whole = base[number % 3 * 23_000 : 46_700 + number * 190].to([torch.float32, torch.half][number % 2], copy=True)
        view = whole[-int(np.prod(shape)) :].reshape(shape) if number % 4 else whole[::10]
        tensors[f"t{number}"] = nn.Parameter(view) if number % 5 else view.permute(list(range(view.ndim))[::-1])
        tensors[f"t{number}"].detach()[(-1,) * view.ndim] = torch.nan
    tensors |= {"again": tensors["t110"], "same_storage": tensors["t111"].detach()[1:]}
    torch.save(tensors, tmp_path / "m")
    assert_holds(tmp_path / "m", {name: tensor.detach().double().numpy() for name, tensor in tensors.items()})


@pytest.mark.parametrize("protocol", [0, 1])
def test_an_old_pickle_of_arrays_is_not_passed_over(tmp_path, protocol):
    torch.save({"w": torch.ones(2)}, tmp_path / "model.pt")
    (tmp_path / "statistics").write_bytes(pickle.dumps({"mean": faulty()}, protocol))
    report = ts.scan(tmp_path)
    assert report.verdict == "incomplete"
    assert "protocol 0 or 1" in report.unchecked[0].why


def test_a_distributed_checkpoint_of_safetensors_says_how_to_scan_it(tmp_path):
    kind = dcp.filesystem.SerializationFormat.SAFETENSORS
    writer = dcp.FileSystemWriter(tmp_path / "saved", serialization_format=kind)
    dcp.save({"w": bad()}, storage_writer=writer, no_dist=True)
    assert "scan a copy by itself" in ts.scan(tmp_path / "saved").unchecked[0].why
    assert_holds((tmp_path / "saved" / "__0_0.distcp").rename(tmp_path / "copy"), {"w": faulty()})
