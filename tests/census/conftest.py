from census.fixtures import backend, gpu, kernel  # noqa: F401
