"""A finding whose origin is a collective only says that the value came from another rank."""

from tensorsan._report import Finding

COLLECTIVE_PREFIX = "c10d."


def is_from_another_rank(finding: Finding) -> bool:
    return (finding.origin.op or "").startswith(COLLECTIVE_PREFIX)
