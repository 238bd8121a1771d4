"""The sdist and the wheel hold what git tracks, and nothing else."""

import tarfile
import zipfile

from commands import call
from install.environments import ROOT


def in_checkout(folder):
    listed = call("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=folder).stdout.splitlines()
    return {name for name in listed if (folder / name).exists()}


def test_sdist(sdist):
    with tarfile.open(sdist) as archive:
        assert {name.partition("/")[2] for name in archive.getnames()} == {*in_checkout(ROOT), "PKG-INFO"}


def test_wheel(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if not name.endswith("/")}
    (compiled,) = (name for name in names if name.startswith("tensorsan/_census/_native.") and name.endswith(".so"))
    # The census comes compiled. The hook comes as source, and is built against the user's PyTorch.
    sources = {name for name in in_checkout(ROOT / "src") if not name.endswith(".cpp") or "/_frontends/" in name}
    assert {name for name in names if ".dist-info/" not in name} == {
        *sources,
        compiled,
        "tensorsan/_launch/_file_watch.so",
    }
    assert {name.partition("/licenses/")[2] for name in names} == {"", "LICENSE", "NOTICE"}
