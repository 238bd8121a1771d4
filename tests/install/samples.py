"""A small file of each kind, with one NaN, as its own library writes it."""

import shutil
import tarfile

import numpy as np

from install.environments import ROOT

VALUES = np.array([[1, 2], [np.nan, 4]], np.float32)
NEED_NO_EXTRA = (
    "w.npz",
    "w.safetensors",
    "w.pt",
    "w.gguf",
    "w.onnx",
    "distributed",
    "w.pt2",
    "w.nemo",
    "w.msgpack",
    "w.joblib",
)


def write(folder):
    shutil.copy(ROOT / "examples/train.py", folder)
    np.savez(folder / "w.npz", w=VALUES)
    for writer in (_pytorch, _flax, _joblib, _gguf, _onnx, _hdf5, _orbax):
        writer(folder)


def _pytorch(folder):
    import torch
    import torch.distributed.checkpoint as dcp
    from safetensors.torch import save_file
    from torch.distributed.checkpoint._extension import ZStandard

    state = {"w": torch.tensor(VALUES)}
    torch.save(state, folder / "w.pt")
    save_file(state, folder / "w.safetensors")
    with tarfile.open(folder / "w.nemo", "w:gz") as archive:
        archive.add(folder / "w.pt", "model_weights.ckpt")
    model = torch.nn.Identity()
    model.register_buffer("w", state["w"])
    torch.export.save(torch.export.export(model, (torch.ones(1),)), folder / "w.pt2")
    for name, extensions in {"distributed": None, "compressed": [ZStandard()]}.items():
        dcp.save(state, storage_writer=dcp.FileSystemWriter(folder / name, _extensions=extensions), no_dist=True)


def _flax(folder):
    from flax.serialization import to_bytes

    (folder / "w.msgpack").write_bytes(to_bytes({"w": VALUES}))


def _joblib(folder):
    import joblib

    joblib.dump({"w": VALUES}, folder / "w.joblib", compress=3)


def _gguf(folder):
    import gguf

    writer = gguf.GGUFWriter(folder / "w.gguf", "llama")
    writer.add_tensor("w", VALUES)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _onnx(folder):
    import onnx

    start = '<ir_version: 10, opset_import: ["" : 21]> model (float[2] x) => (float[2] y)'
    model = onnx.parser.parse_model(start + "{ square = Mul(x, x) \n y = Log(square) }")
    onnx.save(model, folder / "model.onnx")
    np.savez(folder / "zero.npz", x=np.float32([1, 0]))
    np.savez(folder / "large.npz", x=np.float32([2, 300]))
    model.graph.initializer.append(onnx.numpy_helper.from_array(VALUES, "w"))
    onnx.save(model, folder / "w.onnx")


def _hdf5(folder):
    import h5py

    with h5py.File(folder / "w.h5", "w") as file:
        file["w"] = VALUES


def _orbax(folder):
    import orbax.checkpoint as ocp

    ocp.Checkpointer(ocp.PyTreeCheckpointHandler()).save(folder / "orbax", {"w": VALUES})
