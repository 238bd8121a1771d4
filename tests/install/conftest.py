"""Builds the package, and installs it. The options choose from what, on which Python and with which dependencies."""

import sys

import pytest

from install import samples
from install.environments import PYPROJECT, ROOT, Environment, oldest, succeed


def pytest_addoption(parser):
    group = parser.getgroup("install")
    group.addoption("--source", choices=["wheel", "sdist", "git"], default="wheel", help="what to install from")
    group.addoption("--python", default=sys.executable, help="the interpreter to build and install with")
    group.addoption("--wheel", help="a wheel to install, in place of a new one")
    group.addoption("--extras", action="store_true", help="also install each extra alone, and use it")
    group.addoption("--oldest", action="store_true", help="take the oldest dependencies that are allowed")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--extras", False):
        config.hook.pytest_deselected(items=[item for item in items if "with_extra" in item.fixturenames])
        items[:] = [item for item in items if "with_extra" not in item.fixturenames]


@pytest.fixture(scope="session")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    succeed(sys.executable, "-m", "build", "--sdist", "--outdir", folder, ROOT, cwd=folder)
    return next(folder.glob("*.tar.gz"))


@pytest.fixture(scope="session")
def wheel(request, tmp_path_factory):
    """Built from the sdist, so that a file which that lacks is missed."""
    if given := request.config.getoption("--wheel"):
        return request.config.invocation_params.dir / given
    folder, python = tmp_path_factory.mktemp("wheel"), request.config.getoption("--python")
    pip = sys.executable, "-m", "pip", "--python", python
    succeed(*pip, "wheel", "--no-deps", request.getfixturevalue("sdist"), cwd=folder)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="session")
def bare(request, tmp_path_factory):
    """An environment with no extra."""
    option = request.config.getoption
    source = f"git+{ROOT.as_uri()}" if option("--source") == "git" else request.getfixturevalue(option("--source"))
    pins = map(oldest, PYPROJECT["project"]["dependencies"]) if option("--oldest") else ()
    return Environment(tmp_path_factory.mktemp("bare"), option("--python"), [source, *pins])


@pytest.fixture
def with_extra(extra, wheel, request, tmp_path):
    """An environment with one extra."""
    if request.config.getoption("--oldest"):
        pins = map(oldest, PYPROJECT["project"]["optional-dependencies"][extra])
    else:
        pins = PYPROJECT["dependency-groups"]["demo"] if extra == "torch" else ()
    return Environment(tmp_path, request.config.getoption("--python"), [f"{wheel}[{extra}]", *pins])


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    samples.write(folder)
    return folder
