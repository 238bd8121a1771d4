"""One report from the parts of several processes."""

from dataclasses import replace

from samples import FINDING, REPORT
from tensorsan._launch.merge import Evidence, merge
from tensorsan._launch.process_report import Part
from tensorsan._report import Report


def finding(time, **origin):
    return replace(FINDING, time=time, origin=replace(FINDING.origin, **origin))


def merged(*reports):
    parts = [Part(pid, "train.py", report, traced=True, finished=True) for pid, report in enumerate(reports, 1)]
    return merge(Evidence(parts, status=0))


def test_each_origin_comes_once_with_its_earliest_symptom():
    late, early, other = finding(9.0, rank=0, step=8), finding(1.0, rank=1), finding(5.0, line=30)
    assert merged(Report(findings=(other, late)), Report(findings=(early,))).findings == (early, other)


def test_value_from_another_rank_gives_way_to_its_birth():
    echo, birth = finding(1.0, op="c10d.allreduce_"), finding(2.0)
    assert merged(Report(findings=(echo,)), Report(findings=(birth,))).findings == (birth,)
    assert merged(Report(findings=(echo,)), Report()).findings == (echo,)


def test_ranks_that_say_the_same_are_folded():
    report = merged(REPORT, REPORT)
    assert (report.warnings, report.unchecked) == (REPORT.warnings, REPORT.unchecked)
    assert [birth.count for birth in report.ignored] == [24, 2]


def test_steps_before_tracing_began_are_unchecked():
    part = Part(1, "train.py", Report(), traced=True, steps=4, finished=True)
    (skipped,) = merge(Evidence([part], status=0, from_step=2)).unchecked
    assert skipped.what == "the first 2 optimizer steps"


def test_finding_that_could_not_be_saved_is_not_clean():
    part = Part(1, "train.py", Report(), traced=True)
    assert merge(Evidence([part], status=3, stopped=True)).verdict == "incomplete"
