"""`tensorsan run` lists what computed without being watched."""

from commands import run


def parts(traced):
    return [part.what for part in traced.report.unchecked]


def test_jax_program_is_not_watched_by_the_guard(tmp_path, write):
    program = write("""
        import jax, onnxruntime, optax
        for batch in torch.utils.data.DataLoader(torch.linspace(-1, 1, 4)):
            jax.numpy.sqrt(batch.numpy())
        """)
    traced = run("--guard", program, cwd=tmp_path)
    assert (traced.status, traced.report.verdict, parts(traced)[-1]) == (2, "incomplete", "what JAX computed")


def test_jax_in_a_child_without_pytorch_is_traced(tmp_path, write):
    program = write("""
        import subprocess
        torch.nn.ReLU()(torch.ones(2))
        subprocess.run([sys.executable, "-c", "import jax; print(jax.numpy.log(-1.0))"])
        """)
    traced = run(program, cwd=tmp_path)
    assert (traced.status, [each.origin.op for each in traced.report.findings], parts(traced)) == (3, ["log"], [])


def test_inductors_compile_workers_are_not_listed(tmp_path, write):
    program = write("""
        from torch._inductor.compile_worker.subproc_pool import SubprocPool
        pool = SubprocPool(1)
        pool.submit(time.sleep, 1).result()
        pool.shutdown()
        healthy()
        """)
    assert parts(run(program, cwd=tmp_path)) == []
