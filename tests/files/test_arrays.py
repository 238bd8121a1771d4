"""NumPy's files, HDF5, Keras and Orbax."""

import pickle
import zipfile

import h5py
import ml_dtypes
import numpy as np
import pytest

import tensorsan as ts
from files.stored import assert_holds, cut, faulty, healthy, refusal, rows

ARRAYS = {
    "plain": faulty(),
    "fortran": np.asfortranarray(faulty((700, 600))),
    "swapped": faulty().astype(">f2"),
    "scalar": np.array(np.nan),
    "empty": np.ones((0, 4)),
    "brain": faulty(dtype=ml_dtypes.bfloat16),
    "e5m2": faulty(dtype=ml_dtypes.float8_e5m2),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_npy(tmp_path, name):
    np.save(tmp_path / "w.npy", ARRAYS[name])
    assert_holds(tmp_path / "w.npy", {"w": ARRAYS[name]})


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(tmp_path, save):
    record = np.zeros(4, [("label", "S3"), ("point", [("x", ">f8"), ("y", "f2", (2,))])])
    record["point"]["y"][2, 1] = np.inf
    save(path := tmp_path / "m.npz", **ARRAYS, record=record, words=np.array(["a"]), boxed={"w": faulty()})
    fields = {f"record.point.{name}": record["point"][name] for name in "xy"}
    assert_holds(path, {**ARRAYS, **fields, "boxed.0.w": faulty()})
    assert [note.tensor for note in ts.scan(path).warnings] == ["brain"]


def test_a_type_that_numpy_lost_is_not_guessed(tmp_path):
    np.save(tmp_path / "w.npy", faulty(dtype=ml_dtypes.float8_e4m3fn))
    assert "its type was lost in saving" in refusal(tmp_path)


def test_damaged_numpy_files(tmp_path):
    np.save(npy := tmp_path / "w.npy", healthy())
    assert refusal(cut(npy, 10)).endswith("cut short: 10 bytes are missing")
    np.savez(npz := tmp_path / "m.npz", w=healthy((100, 100)))
    assert refusal(cut(npz, 5000)).endswith("cut short: at least 5,000 bytes are missing")
    np.savez_compressed(npz, w=healthy((100, 100)))
    data = bytearray(npz.read_bytes())
    data[20_000] ^= 1
    npz.write_bytes(data)
    assert "damaged" in refusal(npz)


def test_hdf5(tmp_path):
    large = faulty((1500, 1100))
    with h5py.File(path := tmp_path / "m", "w", userblock_size=512) as file:
        file["group/plain"], file["swapped"], file["scalar"] = faulty(), ARRAYS["swapped"], np.nan
        file.create_dataset("chunked", data=large, chunks=(700, 300), compression="lzf", shuffle=True)
        file.create_dataset("unwritten", (2, 3), "f4", fillvalue=np.nan)
        file["table"] = np.array([("a", 1), ("b", np.inf)], [("name", h5py.string_dtype()), ("x", "f4")])
        file["words"], file["alias"], file["group/cycle"] = ["a"], h5py.SoftLink("/swapped"), file["group"]
    others = {"chunked": large, "unwritten": np.full((2, 3), np.nan), "table.x": [1, np.inf], "scalar": np.nan}
    assert_holds(path, {"group/plain": faulty(), "swapped": ARRAYS["swapped"], **others})
    assert refusal(cut(path, 77)).endswith("cut short: 77 bytes are missing")


def test_hdf5_leads_to_no_other_file(tmp_path):
    faulty().tofile(tmp_path / "outside")
    with h5py.File(tmp_path / "m", "w") as file:
        file.create_dataset("raw", (48,), "f4", external=[(tmp_path / "outside", 0, 192)])
        file["link"] = h5py.ExternalLink("other.h5", "/")
    report = ts.scan(tmp_path / "m")
    assert report.tensors == ()
    assert ["not followed" in part.why for part in report.unchecked] == [True, True]


@pytest.mark.filterwarnings("ignore")
def test_keras(tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path / ".keras"))
    import keras

    model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(8, use_bias=False, dtype="bfloat16")])
    model.set_weights([ARRAYS["brain"]])
    model.save(path := tmp_path / "m.keras")
    assert zipfile.is_zipfile(path)
    assert_holds(path, {"layers/dense/vars/0": ARRAYS["brain"]})


def test_a_pickled_jax_array(tmp_path):
    import jax.numpy as jnp

    (tmp_path / "m").write_bytes(pickle.dumps({"w": jnp.asarray(ARRAYS["brain"])}))
    assert_holds(tmp_path / "m", {"w": ARRAYS["brain"]})


def save_orbax(path, tree, **options):
    import orbax.checkpoint as ocp

    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save(path, tree)
    return path


@pytest.mark.parametrize("options", [{}, {"use_zarr3": True}, {"use_ocdbt": False}], ids=str)
def test_orbax(tmp_path, options):
    large = faulty((1500, 1500))
    tree = {"params": {"large": large, "brain": ARRAYS["brain"], "zeros": np.zeros(3)}, "step": 4}
    path = save_orbax(tmp_path / "state", tree, **options)
    assert_holds(tmp_path, {**{f"params.{name}": values for name, values in tree["params"].items()}, "step": 4})
    largest = max((each for each in path.rglob("*") if each.is_file()), key=lambda each: each.stat().st_size)
    cut(largest, 100_000)
    assert ts.scan(path).unchecked
    largest.unlink()
    assert ts.scan(path).unchecked


def test_the_steps_of_an_orbax_manager(tmp_path):
    import orbax.checkpoint as ocp

    with ocp.CheckpointManager(tmp_path) as manager:
        for step, values in {5: healthy(), 10: healthy(), 15: faulty(), 20: healthy()}.items():
            manager.save(step, args=ocp.args.StandardSave({"w": values}))
    assert len(rows(tmp_path / "5")) == 1
    (tmp_path / "20").rename(tmp_path / "20.orbax-checkpoint-tmp")
    scan = ts.scan(tmp_path).scan
    assert [each.verdict for each in scan.checkpoints] == ["clean", "clean", "findings", "incomplete"]
    assert scan.resume_from == str(tmp_path / "10")


@pytest.mark.parametrize("use_ocdbt", [True, False])
def test_what_is_saved_inside_an_orbax_folder(tmp_path, use_ocdbt):
    outer = save_orbax(tmp_path / "state", {"a/w": np.ones(2)}, use_ocdbt=use_ocdbt)
    save_orbax(outer / "ema", {"inner": faulty()}, use_ocdbt=use_ocdbt)
    np.save(outer / "beside.npy", faulty())
    assert_holds(outer, {"a/w": np.ones(2), "inner": faulty(), "beside": faulty()})
