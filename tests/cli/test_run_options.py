"""The options of `tensorsan run`."""

import shlex
from pathlib import Path

from commands import TENSORSAN, Terminal, call, run
from tensorsan._report import Report

EXAMPLE = Path(__file__).parents[2] / "examples" / "train.py"
TRAINING = """
w = torch.ones(2, requires_grad=True)
opt = torch.optim.SGD([w], lr=0.1)
for step in range(4):
    if step == 1:
        fault()
    if step == 3:
        print((w - w).div(0).tolist())
    w.sum().backward()
    opt.step()
"""
COMPILED = """
twice = torch.library.custom_op("tests::twice", lambda x: x * 2, mutates_args=(), schema="(Tensor x) -> Tensor")
twice.register_fake(torch.empty_like)

@torch.compile(backend="inductor")
def root(x):
    return twice((x - 10).sqrt())

print(root(torch.rand(4) + float(sys.argv[1])).sum().item())
"""
DEBUGGED = """
def step():
    secret = 6 * 7
    print((torch.randn(3) * 0).log().tolist())

step()
print("went on")
"""


def test_example_is_blamed_on_its_softmax(tmp_path):
    traced = run(EXAMPLE, cwd=tmp_path)
    (finding,) = traced.report.findings
    assert (traced.status, finding.cause, finding.origin.module, finding.origin.step) == (3, "masked_row", "pool", 21)
    assert "weights = scores.softmax(dim=-1)" in traced.stderr
    assert "nan" not in traced.stdout


def test_clean_run_adds_one_line_to_stderr(tmp_path, write):
    traced = run("--strict", write("print(healthy())"), cwd=tmp_path)
    assert (traced.status, traced.stdout, traced.stderr) == (0, "3.0\n", "tensorsan: no finding.\n")
    assert traced.report == Report(program_status=0)


def test_keep_going_reports_each_origin_once_in_order(tmp_path, write):
    traced = run("--keep-going", write(TRAINING + "fault(); sys.exit(7)"), cwd=tmp_path)
    assert [finding.origin.op for finding in traced.report.findings] == ["aten.log", "aten.div"]
    assert (traced.status, traced.report.program_status, traced.stdout) == (3, 7, "[nan, nan]\n")


def test_from_step_passes_over_earlier_steps(tmp_path, write):
    (finding,) = run("--from-step", "2", write(TRAINING), cwd=tmp_path).report.findings
    assert (finding.origin.op, finding.origin.step) == ("aten.div", 3)


def test_from_step_that_is_never_reached_is_not_clean(tmp_path, write):
    traced = run("--from-step", "50", write(TRAINING), cwd=tmp_path)
    assert (traced.status, traced.report.verdict) == (2, "incomplete")
    assert "--from-step 50 was never reached: the optimizer steps numbered 4" in traced.stderr


def test_ignore_suppresses_a_birth_and_the_report_lists_it(tmp_path, write):
    traced = run("--ignore", "encoder.*", "--ignore", "program.py:5", "--verbose", write("fault()"), cwd=tmp_path)
    assert traced.status == 0
    assert 'suppressed  1 time by "program.py:5": program.py:5, log' in traced.stderr


def test_poison_shows_a_read_of_unwritten_memory(tmp_path, write):
    traced = run("--poison", "--sync", write("print((torch.empty(4) * 0).sum().item())"), cwd=tmp_path)
    assert [finding.cause for finding in traced.report.findings] == ["unwritten_memory"]


def test_healthy_compiled_code_is_clean(tmp_path, write):
    traced = run("--strict", write(COMPILED), "20", cwd=tmp_path)
    assert (traced.status, traced.report.verdict) == (0, "clean"), traced.stderr


def test_rerun_command_works_as_printed(tmp_path, write):
    traced = run(write(COMPILED, "my program.py"), "0", "it's", "--hf-token", "hf_CLISECRET", cwd=tmp_path)
    words = [*TENSORSAN, "run", "--eager", "--json", "report.json", "my program.py", "0", "it's", "--hf-token"]
    assert shlex.split(traced.report.findings[0].rerun) == [*words, "REDACTED"]
    command = shlex.join([*words, "hf_CLISECRET"])
    assert command in traced.stderr
    assert call("sh", "-c", command, cwd=tmp_path).returncode == 3
    assert Report.load(tmp_path / "report.json").findings[0].origin.op == "aten.sqrt"


def test_pdb_opens_in_the_users_frame_after_the_finding(tmp_path, write):
    with Terminal(*TENSORSAN, "run", "--pdb", write(DEBUGGED), cwd=tmp_path) as terminal:
        before = terminal.read(until="(Pdb)")
        assert before.index("log, forward") < before.index("step()")
        terminal.type("p f'secret={secret}'\n")
        terminal.read(until="secret=42")
        terminal.type("continue\n")
        assert "went on" not in terminal.read()
        assert terminal.process.wait() == 3


def test_pdb_keeps_off_stdout_and_goes_on_when_told_to(tmp_path, write):
    keys = "p secret\np fault()\ncontinue\n"
    traced = run("--pdb", "--keep-going", write(DEBUGGED), cwd=tmp_path, stdin=keys)
    assert traced.stdout == "[-inf, -inf, -inf]\nwent on\n"
    assert "(Pdb) 42\n(Pdb) -inf\n" in traced.stderr
    assert len(traced.report.findings) == 1
