"""Launches the cases of stack_ranks.py on two ranks, and says what each must give."""

import json
import os
import sys
from pathlib import Path

import tensorsan as ts
from commands import call, run
from guard.stacks import plan_for
from guard.training import mark_of
from pytorch.test_ranks import torchrun

PROGRAM = Path(__file__).with_name("stack_ranks.py")
FORMS = "decorator", "bare"
VARIABLES = {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(sys.path)}


def launch(folder, cases):
    done = call(*torchrun(2), PROGRAM, *cases, cwd=folder, **VARIABLES)
    assert not done.returncode, done.stderr[-6000:]
    return results_in(folder, cases)


def launch_under_run(folder, cases):
    done = run("--guard", "--on-fault", "skip", *torchrun(2), PROGRAM, *cases, cwd=folder, **VARIABLES)
    assert (folder / "1.json").exists(), done.stderr[-6000:]
    return results_in(folder, cases)


def results_in(folder, cases):
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]
    return {case: [rank[case] for rank in ranks] for case in cases}


def check(results, case):
    function, name = case.split(": ")
    globals()[function](name, *results[case])


def finding_in(report):
    (finding,) = ts.Report.from_json(report).findings
    return finding


def where(report):
    finding = finding_in(report)
    return mark_of(finding), finding.origin.step, finding.origin.rank


def check_findings(name, reports, *, replays_step, first_step=0):
    plan = plan_for(name)
    findings = list(map(finding_in, reports))
    assert [(each.origin.step, each.origin.rank) for each in findings] == [(first_step + step, 1) for step in plan]
    for (step, fault), finding in zip(plan.items(), findings, strict=True):
        if fault == "input":
            # A trace of the steps that follow a fault sees the program write that NaN.
            assert finding.cause == ("bad_input" if replays_step else "misused_sentinel")
        elif fault == "spike":
            assert finding.cause == "bad_batch"
        elif fault == "outside" and not (replays_step or finding.origin.op) and plan.get(step - 1) != "outside":
            assert finding.cause == "outside_model"
        else:
            assert mark_of(finding) == fault


def check_under_run(name, plain, guarded):
    (healthy, first), (_, second) = guarded
    assert not healthy["reports"] and first["reports"] == second["reports"]
    # An optimizer that is still alive shares the guard with the next case's, and their steps are counted together.
    check_findings(name, first["reports"], replays_step=False, first_step=where(first["reports"][0])[1] - 1)
    assert [each["state"] for rank in guarded for each in rank] == [each["state"] for rank in plain for each in rank]


def faults(name, first, second):
    for form in FORMS:
        assert first[form]["reports"] == second[form]["reports"]
        check_findings(name, first[form]["reports"], replays_step=form == "decorator")
        assert [rank[form]["state"] for rank in (first, second)] == [
            rank["never seen"]["state"] for rank in (first, second)
        ]


def healthy(name, *ranks):
    for rank in ranks:
        assert [rank[form] for form in FORMS] == [{"state": rank["plain"]["state"], "reports": []}] * 2


def raising(name, first, second):
    assert first == second
    for form in FORMS:
        assert (where(first[form]["report"]), first[form]["as if never seen"]) == (("inside", 2, 1), True)


def masks(name, *ranks):
    for rank in ranks:
        assert (len(set(rank["states"])), rank["reports"]) == (1, [])


def inference(name, first, second):
    assert first == second and first["skipped"] == [False, True, False]
    assert [(mark, rank) for mark, _, rank in map(where, first["reports"])] == [("inside", 1)]


def collapse(name, first, second):
    assert first == second
    for form in FORMS:
        finding = finding_in(first[form])
        assert (mark_of(finding), finding.origin.rank, finding.symptom.kind) == ("backward", 1, "collapse")


def harm(name, first, second):
    assert first == second and first["saved"] == ["global_step1"]
    for finding in map(finding_in, first["reports"]):
        assert (finding.origin.op, finding.origin.step) == ("AdamW.step", 1)
        assert finding.origin.tensor.endswith("first.weight")


def stalled(name, *ranks):
    cause = "moment_overflow" if any(rank["is frozen"] for rank in ranks) else "clip_overflow"
    found = [finding_in(report) for rank in ranks for report in rank["reports"]]
    assert {(each.cause, each.origin.step) for each in found} == {(cause, 6)}


def frozen(name, first, second):
    """The rank that holds that element says so."""
    (finding,) = map(finding_in, first + second)
    assert finding.cause == "moment_overflow" and finding.origin.tensor.endswith("last.weight.exp_avg_sq")


def gathered(name, *ranks):
    assert not any(rank["saved"] for rank in ranks)
    assert len({finding_in(rank["report"]).origin.tensor for rank in ranks}) == 1


def resumed(name, first, second):
    assert first == second and where(first) == ("inside", 4, 1)


def refusal(name, *ranks):
    assert all("managed_gradient_accumulation is false" in message for rank in ranks for message in rank)


def trainer(name, first, second):
    assert first == second and first["as plain"] == [True] * 3
    assert list(map(where, first["reports"])) == [("origin", 1, 1)] * 2
