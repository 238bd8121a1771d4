"""`tensorsan run` on programs of several threads and processes."""

import sys
import venv

import pytest

from commands import run

FOREVER = """
def forever():
    try:
        while True:
            time.sleep(0.1)
    finally:
        print("cleaned up")
"""


def origins(traced):
    return [finding.origin.line for finding in traced.report.findings]


def test_first_finding_stops_the_program_in_good_order(tmp_path, write):
    program = write("""
        import atexit
        atexit.register(lambda: (time.sleep(1.5), print("exit handler")))
        log = open("log", "w")
        log.write("buffered")
        try:
            fault()
            print("went on")
        finally:
            time.sleep(1.5)
            print("cleaned up")
        """)
    traced = run(program, cwd=tmp_path)
    assert (traced.status, origins(traced), traced.stdout) == (3, [5], "cleaned up\nexit handler\n")
    assert (tmp_path / "log").read_text() == "buffered"
    assert not traced.report.unchecked


@pytest.mark.parametrize(
    "start",
    [
        "import threading; threading.Thread(target=fault).start()",
        "import multiprocessing; multiprocessing.get_context('fork').Process(target=fault).start()",
        "global pool; import multiprocessing as m; pool = m.get_context('fork').Pool(2); pool.apply_async(fault)",
        "import subprocess; subprocess.Popen([sys.executable, '-c', 'import program; program.fault()'])",
        "import contextlib\n    with contextlib.suppress(BaseException): fault()",
    ],
    ids=["thread", "fork", "pool", "subprocess", "swallowed"],
)
def test_finding_elsewhere_ends_the_main_thread_too(tmp_path, write, start):
    source = FOREVER.replace("try:\n", "try:\n        start()\n") + f"def start():\n    {start}\n"
    traced = run(write(source + "if __name__ == '__main__': forever()"), cwd=tmp_path)
    assert (traced.status, origins(traced), traced.stdout) == (3, [5], "cleaned up\n")
    assert "Traceback" not in traced.stderr


def test_program_that_will_not_stop_is_terminated(tmp_path, write):
    program = write("""
        while True:
            try:
                fault()
                time.sleep(0.1)
            except BaseException:
                pass
        """)
    traced = run(program, cwd=tmp_path)
    assert (traced.status, origins(traced), traced.report.program_status) == (3, [5], 143)


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_finding_in_a_dataloader_worker_ends_the_run_without_a_traceback(tmp_path, write, start):
    program = write(f"""
        def collate(batch):
            return fault() if batch == [5] else healthy()

        if __name__ == "__main__":
            options = dict(collate_fn=collate, num_workers=2, multiprocessing_context="{start}")
            print(list(torch.utils.data.DataLoader(range(100), **options)))
        """)
    traced = run(program, cwd=tmp_path)
    assert (traced.status, origins(traced), traced.stdout) == (3, [5], "")
    assert "Traceback" not in traced.stderr


def test_processes_that_end_in_the_normal_course_are_not_missed(tmp_path, write):
    program = write("""
        import multiprocessing, pickle, subprocess
        from concurrent.futures import ProcessPoolExecutor

        if __name__ == "__main__":
            for start in ("fork", "forkserver"):
                with multiprocessing.get_context(start).Pool(2) as pool:
                    pool.apply(healthy)
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                pool.submit(healthy).result()
            assert pickle.loads(pickle.dumps(os._exit)) is os._exit
            subprocess.run(["true"], preexec_fn=os.getpid)
            subprocess.run([sys.executable, "-I", "-c", "import time; time.sleep(1)"])
            for leave in (lambda: os._exit(0), lambda: os.execvp("true", ["true"])):
                if not (child := os.fork()):
                    leave()
                os.waitpid(child, 0)
            options = dict(num_workers=1, persistent_workers=True, multiprocessing_context="fork")
            unfinished = iter(torch.utils.data.DataLoader(range(100), **options))
            next(unfinished)
        """)
    traced = run("--strict", program, cwd=tmp_path)
    assert (traced.status, traced.stderr) == (0, "tensorsan: no finding.\n")


def test_ops_in_terminated_workers_alone_count_as_traced(tmp_path, write):
    program = write("""
        import multiprocessing
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply(healthy)
        """)
    assert run("--strict", program, cwd=tmp_path).status == 0


@pytest.mark.parametrize("daemon", [False, True])
def test_killed_child_is_unchecked(tmp_path, write, daemon):
    program = write(f"""
        import multiprocessing
        child = multiprocessing.get_context("fork").Process(target=lambda: os.kill(os.getpid(), 9), daemon={daemon})
        child.start()
        child.join()
        healthy()
        """)
    traced = run(program, cwd=tmp_path)
    assert (traced.status, traced.report.verdict) == (0, "incomplete")
    assert "(program.py): it was killed before it could finish" in traced.stderr


def test_child_that_outlives_the_program_is_unchecked(tmp_path, write):
    program = write("""
        healthy()
        launcher, (wait, ready) = os.getppid(), os.pipe()
        if os.fork():
            os.read(wait, 1)
        else:
            os.write(ready, b"!")
            import psutil
            while psutil.pid_exists(launcher) and psutil.Process(launcher).status() != "zombie":
                time.sleep(0.1)
        """)
    assert "it outlived the program" in run(program, cwd=tmp_path).stderr


def test_killed_program_keeps_its_findings(tmp_path, write):
    traced = run("--keep-going", write("fault(); os.kill(os.getpid(), 9)"), cwd=tmp_path)
    assert (traced.status, origins(traced), traced.report.program_status) == (3, [5], 137)
    assert [gap.why for gap in traced.report.unchecked] == ["the program was killed by SIGKILL"]


@pytest.mark.skipif(sys.platform != "linux", reason="untraced processes are found through /proc")
def test_child_that_cannot_be_armed_is_never_clean(tmp_path, write):
    write("fault(); time.sleep(2)", "child.py")
    program = write("healthy(); import subprocess; subprocess.run([sys.executable, '-I', 'child.py'])")
    traced = run("--strict", program, cwd=tmp_path)
    assert (traced.status, traced.report.verdict) == (2, "incomplete")
    assert "-I child.py`: it loaded PyTorch without being traced" in traced.stderr


def test_interpreter_without_tensorsan_is_named(tmp_path, write):
    import torch

    venv.create(tmp_path / "other", symlinks=True)
    # The folder on the path gives it PyTorch; the None hides tensorsan however that was installed.
    prelude = f"import sys; sys.path.append({torch.__path__[0]!r} + '/..'); sys.modules['tensorsan'] = None\n"
    program = write("import torch; print(torch.ones(2).sum().item())", prelude=prelude)
    traced = run("other/bin/python", program, cwd=tmp_path)
    assert (traced.status, traced.stdout) == (2, "2.0\n")
    assert "other/bin/python could not start tensorsan" in traced.stderr


def test_pytorch_first_imported_in_a_side_thread_is_never_clean(tmp_path, write):
    write("healthy()", "work.py")
    source = """
        import threading
        loader = threading.Thread(target=__import__, args=("work",))
        loader.start()
        loader.join()
        import work
        work.fault()
        """
    assert run(write(source, prelude=""), cwd=tmp_path).report.verdict != "clean"


def test_torchrun_gives_one_finding_on_the_rank_of_its_birth(tmp_path, write):
    program = write("""
        import torch.distributed as dist
        dist.init_process_group("gloo")
        x = (torch.rand(3) + 1 - 5 * dist.get_rank()).sqrt()
        dist.all_reduce(x)
        print(x.sum().item())
        dist.barrier()
        """)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    traced = run(*torchrun, "--nproc-per-node=2", program, cwd=tmp_path)
    (finding,) = traced.report.findings
    assert (traced.status, finding.origin.op, finding.origin.rank) == (3, "aten.sqrt", 1)
