"""hf:// addresses, against a cache that huggingface_hub's own helpers lay out, with the hub out of reach."""

import hashlib

import onnx
import pytest
from huggingface_hub import constants
from huggingface_hub._tree_cache import TreeCacheEntry, write_tree_cache
from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store
from safetensors.numpy import save

import tensorsan as ts
from files.stored import faulty, healthy, refusal, write_onnx

COMMIT = "a" * 40
GOOD = save({"w": healthy()})


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "cache"


def put(cache, files, *, listed=None, kind="models", revision="main", shared=False):
    """`listed` names the files of the repository, as a snapshot_download would have noted them."""
    root = cache / f"{kind}--o--m"
    for path in (root / "refs" / revision, root / "blobs" / "any"):
        path.parent.mkdir(parents=True, exist_ok=True)
    (root / "refs" / revision).write_text(COMMIT)
    for name, content in files.items():
        blob, link = root / "blobs" / hashlib.sha256(content).hexdigest(), root / "snapshots" / COMMIT / name
        blob.write_bytes(content)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to("../" * (2 + name.count("/")) + f"blobs/{blob.name}")
        if shared:
            options = {"xet_hash": blob.name, "cache_dir": cache, "expected_size": len(content)}
            assert publish_blob_to_shared_store(blob_path=str(blob), **options)
    if listed:
        write_tree_cache(str(root), COMMIT, {name: TreeCacheEntry(1, "0" * 40) for name in listed})
    return root / "snapshots" / COMMIT


@pytest.mark.parametrize(
    ("root", "options"),
    [
        ("hf://o/m", {}),
        ("hf://models/o/m", {}),
        ("hf://datasets/o/m", {"kind": "datasets"}),
        ("hf://o/m@refs/pr/1", {"revision": "refs/pr/1"}),
        ("hf://o/m@feature%2Fx", {"revision": "feature/x"}),
    ],
)
def test_addresses(cache, root, options):
    put(cache, {"unet/w": GOOD}, listed=["unet/w"], **options)
    for inner in ("", "/", "/unet", "/unet/", "/unet/w", "/*/w"):
        report = ts.scan(root + inner)
        assert (report.unchecked, [row.file for row in report.tensors]) == ((), [f"{root}/unet/w"])
    assert refusal(f"{root}/vae").endswith(f"{root} has no vae")


@pytest.mark.parametrize("address", ["hf://nobody", "hf://", "hf://o/m/../x", "hf://o/m@..%2F..", "hf://buckets/o/b"])
def test_addresses_that_are_refused(cache, address):
    assert ("hf buckets sync" if "buckets" in address else "hf://owner/name") in refusal(address)


@pytest.mark.parametrize("listed", [None, ["step_1/w", "step_2/w", "step_2/v"]])
def test_a_partial_cache_is_never_clean(cache, listed):
    put(cache, {"step_1/w": GOOD, "step_2/w": GOOD}, listed=listed)
    for address in ("hf://o/m", "hf://o/m/step_2", "hf://o/m/step_2/*", "hf://o/m/step_2/v"):
        report = ts.scan(address)
        assert (report.verdict, report.scan.resume_from) == ("incomplete", None)
        assert all("the hub is out of reach" in part.why for part in report.unchecked)
    assert len(ts.scan("hf://o/m").tensors) == 2
    assert ts.scan("hf://o/m/step_2/w").verdict == "clean"


@pytest.mark.parametrize("shared", [False, True])
def test_external_data_in_a_cache(cache, tmp_path, shared):
    options = {"save_as_external_data": True, "location": "m.onnx_data", "size_threshold": 0}
    write_onnx(tmp_path / "m.onnx", [onnx.numpy_helper.from_array(faulty(), "w")], **options)
    files = {name: (tmp_path / name).read_bytes() for name in ("m.onnx", "m.onnx_data")}
    snapshot = put(cache, files, listed=files, shared=shared)
    for path in ("hf://o/m", "hf://o/m/m.onnx", snapshot, cache):
        report = ts.scan(path)
        assert (report.unchecked, [row.nan for row in report.tensors]) == ((), [1])
    blob = snapshot / (snapshot / "m.onnx_data").readlink()
    blob.unlink()
    blob.symlink_to(tmp_path / "m.onnx_data")
    assert "outside its folder" in refusal(snapshot / "m.onnx")
