"""Two real ranks on gloo: the rank of the birth is blamed, and a value that only arrives is no fault."""

import sys
from pathlib import Path

import pytest

from commands import run

pytestmark = pytest.mark.one_hook

PROGRAM = Path(__file__).with_name("ranks.py")


def torchrun(ranks):
    meeting = "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"
    return sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(ranks), *meeting


def run_ranks(folder, *arguments):
    return run(*torchrun(2), PROGRAM, *arguments, cwd=folder, GLOO_SOCKET_IFNAME="lo")


@pytest.mark.parametrize("way", ["ddp", "fsdp"])
def test_the_rank_of_the_birth_is_blamed(way, tmp_path):
    traced = run_ranks(tmp_path, way, "faulty")
    (finding,) = traced.report.findings
    assert (finding.origin.rank, finding.origin.step, finding.cause) == (1, 2, "singular_derivative"), traced
    assert PROGRAM.read_text().splitlines()[finding.origin.line - 1].endswith("# origin")


def test_another_ranks_skipped_step_and_sentinel_are_harmless(tmp_path):
    traced = run_ranks(tmp_path, "by-hand", "healthy")
    assert (traced.status, traced.report.verdict) == (0, "clean"), traced
