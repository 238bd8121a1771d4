"""Whether a run with no NaN is still learning."""

from tensorsan._analyses.health.analysis import Health, HealthNews, stops_run
from tensorsan._analyses.health.problems import CAUSES

__all__ = ["CAUSES", "Health", "HealthNews", "stops_run"]
