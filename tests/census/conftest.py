import pytest

from census.gpus import EmulatedGpu, RealGpu


@pytest.fixture(scope="session")
def emulated_gpu(tmp_path_factory):
    return EmulatedGpu(tmp_path_factory.mktemp("kernels"))


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request, monkeypatch):
    if request.param == "cuda":
        yield RealGpu()
    else:
        with request.getfixturevalue("emulated_gpu").installed(monkeypatch) as emulated:
            yield emulated
