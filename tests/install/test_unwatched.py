"""TensorFlow is listed as unchecked when it computes. It is tested here, since it is too large for `make test`."""

import json

import pytest

from install.environments import Environment

PROGRAMS = {
    "imported": "",
    "eager": "tf.sqrt(-1.0)",
    "function": "tf.function(lambda: tf.sqrt(-1.0))()",
    "session": "tf.compat.v1.disable_eager_execution(); tf.compat.v1.Session().run(tf.sqrt(-1.0))",
}


@pytest.fixture(scope="module")
def with_tensorflow(wheel, request, tmp_path_factory):
    return Environment(
        tmp_path_factory.mktemp("tensorflow"), request.config.getoption("--python"), [wheel, "tensorflow-cpu"]
    )


@pytest.mark.parametrize("name", PROGRAMS)
def test_tensorflow_is_listed_when_it_computes(with_tensorflow, tmp_path, name):
    (tmp_path / "program.py").write_text(f"import tensorflow as tf\n{PROGRAMS[name]}")
    done = with_tensorflow.call("tensorsan", "run", "--json", "report.json", "program.py", cwd=tmp_path)
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["program_status"] == 0, done.stderr
    listed = [part["what"] for part in report["unchecked"]]
    assert listed == ["the whole program"] + ["what TensorFlow computed"] * (name != "imported")
