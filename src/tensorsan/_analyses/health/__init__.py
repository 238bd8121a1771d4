"""Whether a run with no NaN is still learning."""

from tensorsan._analyses.health.analysis import Health, HealthNews

__all__ = ["Health", "HealthNews"]
