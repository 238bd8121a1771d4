"""NumPy's files, HDF5, Keras and Orbax."""

import pickle
import zipfile
import zlib

import h5py
import ml_dtypes
import numpy as np
import pytest

import tensorsan as ts
from files.stored import assert_holds, cut, faulty, healthy, refusal, rows
from tensorsan._files.readers import arrays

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


def test_hdf5_attributes_and_ragged_columns(tmp_path):
    ragged = np.array([(np.array([np.nan, 1]), 2)], [("row", h5py.vlen_dtype("f8")), ("x", "f4")])
    with h5py.File(path := tmp_path / "m", "w") as file:
        file["norm/w"] = healthy()
        file["rows"] = np.arange(6)
        file["rows"].make_scale()
        file["norm/w"].dims[0].attach_scale(file["rows"])
        file.attrs.update(version="3", axes=[1, 2], best=np.inf, none=h5py.Empty("f4"))
        file["norm"].attrs["mean"], file["norm/w"].attrs["scales"] = faulty(), ARRAYS["swapped"]
    attributes = {"norm@mean": faulty(), "norm/w@scales": ARRAYS["swapped"]}
    assert_holds(path, {"norm/w": healthy(), "rows": np.arange(6), **attributes})
    assert [note.tensor for note in ts.scan(path).warnings] == ["@best"]
    with h5py.File(path, "w") as file:
        file["table"] = file.attrs["table"] = ragged
    assert [part.what.rpartition(" ")[2] for part in ts.scan(path).unchecked] == ["@table", "table.row"]


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_large_hdf5_chunks_are_decoded_in_pieces(tmp_path, monkeypatch, compression):
    monkeypatch.setattr(arrays, "LARGE_CHUNK_BYTES", 0)
    values, options = faulty((700, 600)), {"chunks": (512, 512), "compression": compression, "fillvalue": np.nan}
    with h5py.File(path := tmp_path / "m", "w") as file:
        first = file.create_dataset("w", data=values, **options).id.get_chunk_info(0)
        file.create_dataset("unwritten", values.shape, "f4", **options)[:512] = values[:512]
    assert_holds(path, {"w": values, "unwritten": np.where(np.arange(700)[:, None] < 512, values, np.nan)})
    monkeypatch.setattr(h5py.Dataset, "__getitem__", None)
    assert rows(path, include="w")["w"].nan == 1
    if compression:
        data = bytearray(path.read_bytes())
        data[first.byte_offset + first.size - 1] ^= 1
        path.write_bytes(data)
        assert "incorrect data check" in ts.scan(path, include="w").unchecked[0].why


@pytest.mark.parametrize("damage", [lambda data: data[:-1] + bytes([data[-1] ^ 1]), lambda data: data[:-4]])
def test_the_checksum_of_a_large_chunk_that_overhangs_its_array_is_verified(tmp_path, monkeypatch, damage):
    monkeypatch.setattr(arrays, "LARGE_CHUNK_BYTES", 0)
    with h5py.File(path := tmp_path / "m", "w") as file:
        dataset = file.create_dataset("w", (5,), "f4", maxshape=(None,), chunks=(1 << 20,), compression="gzip")
        dataset.id.write_direct_chunk((0,), damage(zlib.compress(bytes(4 << 20))))
    assert "damaged" in ts.scan(path).unchecked[0].why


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
    model.save_weights(path := tmp_path / "m.weights.h5")
    assert_holds(path, {"layers/dense/vars/0": ARRAYS["brain"]})

    for values in (healthy(), faulty()):
        layers = [keras.Input((6,)), keras.layers.Dense(8, use_bias=False, name="d"), keras.layers.ReLU()]
        model = keras.Sequential(layers, name="s")
        model.set_weights([values])
        model.save(path := tmp_path / "m.h5")
        assert_holds(path, {"model_weights/d/s/d/kernel": values})
    assert "cut short" in refusal(cut(path, 1))
    h5py.File(path, "w").close()
    assert refusal(path, tmp_path / "m.keras").endswith("it holds no tensors")


def test_a_pickled_jax_array(tmp_path):
    import jax.numpy as jnp

    (tmp_path / "m").write_bytes(pickle.dumps({"w": jnp.asarray(ARRAYS["brain"])}))
    assert_holds(tmp_path / "m", {"w": ARRAYS["brain"]})


def save_orbax(path, tree, **options):
    import orbax.checkpoint as ocp

    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save(path, tree)
    return path


@pytest.mark.parametrize("use_zarr3", [False, True])
@pytest.mark.parametrize("use_ocdbt", [False, True])
def test_orbax(tmp_path, monkeypatch, use_zarr3, use_ocdbt):
    monkeypatch.setattr(arrays, "LARGE_CHUNK_BYTES", 1 << 20)
    large = faulty((700, 600))
    tree = {"params": {"large": large, "brain": ARRAYS["brain"], "zeros": np.zeros(3)}, "step": 4}
    path = save_orbax(tmp_path / "state", tree, use_zarr3=use_zarr3, use_ocdbt=use_ocdbt)
    assert_holds(tmp_path, {**{f"params.{name}": values for name, values in tree["params"].items()}, "step": 4})
    with monkeypatch.context() as patch:
        patch.setattr("tensorsan._files.readers.orbax._read_box", lambda *_: 1 / 0)
        assert rows(tmp_path, include="params.large")["params.large"].nan == 1
    largest = max((each for each in path.rglob("*") if each.is_file()), key=lambda each: each.stat().st_size)
    for missing in (3, 100_000) if not use_ocdbt else (100_000,):
        cut(largest, missing)
        assert ts.scan(path).unchecked
    largest.unlink()
    assert ts.scan(path).unchecked


@pytest.mark.parametrize("driver", ["zarr", "zarr3"])
def test_a_zarr_array_without_orbax(tmp_path, driver):
    import tensorstore

    spec = {"driver": driver, "kvstore": f"file://{tmp_path}/w/"}
    tensorstore.open(spec, create=True, dtype="float32", shape=(6, 8)).result().write(faulty()).result()
    (tmp_path / "zarr.json").write_text('{"zarr_format": 3, "node_type": "group"}')
    np.save(tmp_path / "beside.npy", healthy())
    assert_holds(tmp_path, {"w": faulty(), "beside": healthy()})
    assert_holds(tmp_path / "w", {"w": faulty()})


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
