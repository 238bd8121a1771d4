"""All scripts of programs/ under `tensorsan run`, its options, and the cost of a long scan. It takes minutes."""

import sys
import time

import jax
import jax.numpy as jnp
import pytest

import tensorsan as ts
from commands import call, run
from jax_source.program_runs import FAULTY, FOLDER, HEALTHY, answer_of, named_by

EACH = "import runpy, sys\nfor script in sys.argv[1:]: runpy.run_path(script, run_name='__main__')"


@pytest.mark.parametrize("script", FAULTY, ids=lambda script: script.stem)
def test_fault_is_named_at_its_line(script, tmp_path):
    """A finding ends the process, so each has its own."""
    done = run(script, cwd=tmp_path)
    assert (done.status, named_by(done.report), done.report.unchecked) == (3, [answer_of(script)], ())


@pytest.mark.parametrize("part", range(4))
def test_healthy_scripts_are_clean_and_print_the_same(part, tmp_path):
    command = sys.executable, "-c", EACH, *HEALTHY[part::4]
    done = run(*command, cwd=tmp_path)
    assert (done.status, done.report.verdict, done.stdout) == (0, "clean", call(*command, cwd=tmp_path).stdout)


def test_pytorch_and_jax_give_one_report(tmp_path):
    program = "import torch, jax\nprint(torch.tensor(-1.0).sqrt())\nprint(jax.numpy.log(-1.0))"
    done = run("--keep-going", sys.executable, "-c", program, cwd=tmp_path)
    assert [(each.origin.line, each.origin.op) for each in done.report.findings] == [(2, "aten.sqrt"), (3, "log")]


def test_eager_sees_what_a_finite_result_hides(tmp_path):
    kernel = "lambda x, s: jnp.exp(-(x * x) @ s)"
    program = (
        sys.executable,
        "-c",
        f"import jax.numpy as jnp, jax\nprint(jax.jit({kernel})(jnp.array([2e19]), jnp.array([2e-38])))",
    )
    assert [run(*option, *program, cwd=tmp_path).status for option in ((), ("--eager",))] == [0, 3]


def test_from_step_leaves_the_earlier_steps_out(tmp_path):
    report = run("--from-step", "4", FOLDER / "fault_linen_masked_row.py", cwd=tmp_path).report
    assert (report.findings[0].origin.step, report.unchecked[0].what) == (5, "the first 4 optimizer steps")


def test_sharded_step_is_replayed(tmp_path):
    (tmp_path / "sharded.py").write_text(
        "import jax, jax.numpy as jnp\n"
        "jax.config.update('jax_num_cpu_devices', 2)\n"
        "jax.set_mesh(jax.make_mesh((2,), ('data',)))\n"
        "step = jax.jit(lambda w, x: (w + 1, jnp.log(x - w).mean()), donate_argnums=0)\n"
        "w, x = jnp.zeros(()), jax.device_put(jnp.arange(4.0) + 2.5, jax.P('data'))\n"
        "for _ in range(5):\n"
        "    w, loss = step(w, x)\n"
        "    print(loss)\n"
    )
    done = run("sharded.py", cwd=tmp_path)
    assert (named_by(done.report), done.report.unchecked) == ([("sharded.py", 4, "domain_error")], ())


def test_sharded_checkpoint_is_finished_and_is_the_symptom(tmp_path):
    (tmp_path / "save.py").write_text(
        "import os, jax, jax.numpy as jnp, orbax.checkpoint as ocp\n"
        "jax.config.update('jax_num_cpu_devices', 2)\n"
        "x = jax.device_put(jnp.arange(4.0) - 1, jax.NamedSharding(jax.make_mesh((2,), ('data',)), jax.P('data')))\n"
        "with ocp.StandardCheckpointer() as checkpointer:\n"
        "    checkpointer.save(os.path.abspath('state'), {'w': jnp.sqrt(x), 'x': x})\n"
    )
    (finding,) = run("save.py", cwd=tmp_path).report.findings
    assert (finding.origin.op, finding.symptom.what) == ("sqrt", "NaN in a tensor that is saved")
    assert len(ts.scan(tmp_path / "state").tensors) == 2


def test_time_of_a_scan_grows_with_its_length():
    def seconds(length):
        scan = jax.jit(lambda w, xs: jax.lax.scan(lambda h, x: (jnp.tanh(h * w + x), h), jnp.ones(8), xs)[1].sum())
        began = time.process_time()
        assert ts.locate(scan, (jnp.ones(8), jnp.ones((length, 8)))).verdict == "clean"
        return time.process_time() - began

    seconds(10)
    assert seconds(4000) < 6 * seconds(1000)
