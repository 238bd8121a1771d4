"""The cases of Keras that are too slow for every run of the tests."""

import pytest

from guard.test_keras import run


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_loss_scaling_a_harmful_last_update_and_a_healthy_run_in_float16(backend, tmp_path):
    run(backend, tmp_path, "scaling", "harming", "mixed", *["with_another_optimizer"] * (backend == "torch"))


def test_another_backend_is_refused(tmp_path):
    run("numpy", tmp_path, "on_another_backend")
