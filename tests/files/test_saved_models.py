"""What torch.export, Flax, joblib and Equinox write."""

import io
import json
import tracemalloc
import zipfile

import joblib
import ml_dtypes
import msgpack
import numpy as np
import pytest
import torch

import tensorsan as ts
from files.stored import assert_holds, cut, faulty, healthy, refusal, rows, saved
from tensorsan._files.readers import exported, unpickling
from tensorsan._files.regions import File

BRAIN = faulty(dtype=ml_dtypes.bfloat16)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.from_numpy(faulty()))
        self.register_buffer("view", self.weight.detach().T[1:3])
        self.register_buffer("brain", torch.from_numpy(faulty()).bfloat16())
        self.register_buffer("none", torch.ones(0, 3))
        self.constant = torch.from_numpy(faulty(seed=2))

    def forward(self, x):
        return x * self.weight * self.constant * self.brain + self.view.sum()


EXPORTED = {
    "weight": faulty(),
    "view": faulty().T[1:3],
    "brain": BRAIN,
    "none": np.ones((0, 3)),
    "constant": faulty(seed=2),
}


@pytest.fixture(scope="module")
def program():
    return torch.export.export(Model(), (torch.full((8,), torch.nan),))


def rewrite(path, changes):
    """Replace or add members of a .pt2, and leave out those that map to None."""
    with zipfile.ZipFile(path) as archive:
        members = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (members | changes).items():
            if content is not None:
                archive.writestr(f"m/{name}", content)
    return path


def weights_in(path):
    with zipfile.ZipFile(path) as archive:
        return [name.partition("/")[2] for name in archive.namelist() if "/data/weights/" in name]


def test_an_exported_program(tmp_path, program):
    torch.export.save(program, path := tmp_path / "m.pt2", extra_files={"notes": "trained for a week"})
    assert_holds(path, EXPORTED)
    assert "cut short" in refusal(cut(path, 30))


def test_several_programs_in_one_archive(tmp_path, program):
    from torch.export.pt2_archive._package import package_pt2

    package_pt2(str(path := tmp_path / "m.pt2"), exported_programs={"a": program, "b": program})
    assert_holds(path, {f"{model}.{name}": values for model in "ab" for name, values in EXPORTED.items()})


def test_an_exported_program_that_lacks_something(tmp_path, program):
    for pick in (min, max):
        torch.export.save(program, path := tmp_path / "m.pt2")
        lost = pick(weights_in(path))
        assert "lacks m/data/weights/" in ts.scan(rewrite(path, {lost: None})).unchecked[0].why
    torch.export.save(program, path)
    assert "compiled code" in refusal(rewrite(path, {"data/aotinductor/model/m.so": b"\x7fELF" + bytes(range(99))}))


def test_a_program_exported_from_the_meta_device(tmp_path):
    with torch.device("meta"):
        program = torch.export.export(torch.nn.Linear(2, 2, bias=False), (torch.ones(2),))
    torch.export.save(program, tmp_path / "m.pt2")
    assert refusal(tmp_path / "m.pt2").endswith("has no values")


def test_the_layout_of_pytorch_2_8(tmp_path, program):
    torch.export.save(program, path := tmp_path / "m.pt2")
    state = saved(lambda file: torch.save(program.state_dict, file))
    assert_holds(rewrite(path, {**dict.fromkeys(weights_in(path)), "data/weights/model.pt": state}), EXPORTED)


def test_the_numbers_of_the_types_are_pytorchs():
    from torch._export.serde.serialize import _SERIALIZE_TO_TORCH_DTYPE

    theirs = {int(number): str(dtype).removeprefix("torch.") for number, dtype in _SERIALIZE_TO_TORCH_DTYPE.items()}
    assert theirs.items() <= exported._DTYPES.items()


def test_flax(tmp_path):
    import jax.numpy as jnp
    from flax.serialization import to_bytes

    arrays = {
        "kernel": jnp.asarray(faulty((300, 200))),
        "brain": jnp.asarray(BRAIN),
        "fp8": faulty(dtype=ml_dtypes.float8_e5m2),
        "ids": np.arange(3),
        "none": np.ones((0, 2)),
        "zero_axes": np.array(np.nan),
        "scalar": np.float16(np.inf),
    }
    others = {"loss": float("nan"), "step": 3, "note": "long" * 9000, "words": np.array(["a"]), "z": 1j, "no": None}
    (path := tmp_path / "checkpoint_3").write_bytes(to_bytes({"params": arrays, "pair": (healthy(), 1), **others}))
    assert_holds(path, {**{f"params.{name}": values for name, values in arrays.items()}, "pair.0": healthy()})
    assert [note.tensor for note in ts.scan(path).warnings] == ["loss"]
    path.write_bytes(to_bytes(faulty()))
    assert_holds(path, {"checkpoint_3": faulty()})
    (path := tmp_path / "m.msgpack").write_bytes(to_bytes({}))
    assert "too small" in refusal(tmp_path)


@pytest.mark.parametrize("shape", [(200,), (5, 40), (3, 1, 7, 11)])
@pytest.mark.parametrize("chunk_bytes", [4, 52, 308])
def test_flax_cuts_a_large_array_into_chunks(tmp_path, monkeypatch, shape, chunk_bytes):
    from flax import serialization

    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", chunk_bytes)
    (path := tmp_path / "m").write_bytes(serialization.to_bytes({"w": faulty(shape)}))
    assert b"chunked" in path.read_bytes()
    assert_holds(path, {"w": faulty(shape)})


def test_bytes_in_a_msgpack_file_that_flax_did_not_write(tmp_path):
    for value in (faulty().tobytes(), msgpack.ExtType(42, faulty().tobytes())):
        (tmp_path / "m").write_bytes(msgpack.packb({"data": value}))
        assert refusal(tmp_path).startswith(f"{tmp_path / 'm'}, data: ")


@pytest.mark.parametrize("kind", ["flax", "joblib"])
def test_a_large_array_is_never_loaded(tmp_path, kind):
    from flax.serialization import to_bytes

    tree, path = {"w": np.ones(4 << 20, "f4")}, tmp_path / "m"
    path.write_bytes(to_bytes(tree)) if kind == "flax" else joblib.dump(tree, path)
    rows(path)
    tracemalloc.start()
    try:
        assert rows(path)["w"].size == 4 << 20
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


class Estimator:
    def __init__(self, **fields):
        vars(self).update(fields)


@pytest.mark.parametrize(
    ("compress", "protocol"),
    [(0, 2), (0, 4), (0, 5), *((codec, None) for codec in ("zlib", "gzip", "bz2", "lzma", "xz", "lz4"))],
)
def test_joblib(tmp_path, compress, protocol):
    nodes = np.zeros(4, [("left", "i8"), ("threshold", "f8")])
    nodes["threshold"][2] = np.nan
    arrays = {
        "coef_": faulty(),
        "fortran": np.asfortranarray(faulty((70, 60))),
        "swapped": faulty().astype(">f2"),
        "brain": BRAIN,
        "scalar": np.array(np.nan),
        "none": np.ones((0, 2)),
    }
    others = {
        "nodes": nodes,
        "boxed": np.array([faulty(), None], object),
        "classes_": np.array(["a", "bc"]),
        "dates": np.zeros(2, "M8[s]"),
        "tensor": torch.from_numpy(faulty()),
    }
    joblib.dump(Estimator(**arrays, **others), path := tmp_path / "m", compress and (compress, 1), protocol)
    fields = {f"nodes.{name}": nodes[name] for name in nodes.dtype.names}
    assert_holds(path, {**arrays, **fields, "boxed.0": faulty(), "tensor": faulty()})
    assert "cut short" in refusal(cut(path, 1))


def test_joblib_from_before_it_aligned_its_arrays(tmp_path):
    class Pipe:
        def __init__(self, file):
            self.write = file.write

        def tell(self):
            raise io.UnsupportedOperation

    (tmp_path / "m").write_bytes(saved(lambda file: joblib.dump({"w": faulty()}, Pipe(file))))
    assert_holds(tmp_path / "m", {"w": faulty()})


def test_the_pickles_inside_joblibs_share_its_limit(tmp_path):
    joblib.dump([np.array([None] * 40_000, object)] * 4, path := tmp_path / "m")
    with File(str(path)).whole().open() as cursor, pytest.raises(ts.TensorsanError, match="instructions in a pickle"):
        unpickling.load(cursor, print, 100_000)


@pytest.mark.parametrize("settings", [None, {"width": 2}, {"names": ["é"] * 5000}])
def test_equinox(tmp_path, settings):
    import equinox as eqx
    import jax

    model = eqx.nn.Linear(8, 6, key=jax.random.key(0))
    model = eqx.tree_at(lambda model: model.weight, model, jax.numpy.asarray(faulty()))
    with (path := tmp_path / "model").open("wb") as file:
        if settings:
            file.write(json.dumps(settings).encode() + b"\n")
        eqx.tree_serialise_leaves(file, (model, jax.numpy.asarray(BRAIN), 0.5, jax.nn.relu))
    assert_holds(tmp_path, {"0": faulty(), "1": model.bias, "2": BRAIN, "3": 0.5})
    assert "cut short" in refusal(cut(path, 1))
    (tmp_path / "model.eqx").write_text(json.dumps(settings or {}) + "\n")
    assert len(ts.scan(tmp_path).unchecked) == 2
