"""Lists the lines that round, and measures how much."""

from __future__ import annotations

import numpy as np

from tensorsan._frontends.host_results.arrays import distance, format_of, in_float64, largest
from tensorsan._frontends.host_results.values import HostOp
from tensorsan._trace.result_writer import ResultWriter
from tensorsan._trace.results import Array, Rounding, line_key

_MOST_MEASURED = 4


class RoundingLines:
    def __init__(self, writer: ResultWriter) -> None:
        self._lines = writer.tape.lines
        few = (lane for lane in writer.recording.lanes if not lane.inverted and len(lane.lines) <= _MOST_MEASURED)
        self._measured = {line for lane in few for line in lane.lines}
        self._keys: dict[object, str] = {}

    def note(self, op: HostOp, real: Array) -> str:
        """This op rounds. Returns its line."""
        place, when = op.at
        line = self._keys.get((place, when.phase)) or self._keys.setdefault((place, when.phase), line_key(*op.at))
        if line not in self._lines:
            self._lines[line] = Rounding(op.name, place, when, real.dtype.name)
        return line

    def measure(self, line: str, op: HostOp, real: Array, exact: Array) -> None:
        """`exact` is the op's result in the shadow's format, on the real operands."""
        format = format_of(real.dtype)
        if format and line in self._measured and (error := distance(real, exact)) > self._lines[line].error:
            magnitudes = np.abs(in_float64(exact))
            tiny = np.count_nonzero((magnitudes > 0) & (magnitudes < format.smallest_normal))
            flushed = int(tiny) / max(int(np.count_nonzero(magnitudes)), 1)
            self._lines[line] = Rounding(op.name, *op.at, real.dtype.name, error, largest(exact), flushed)
