"""How long it takes to pair the results of two runs and name the origin, as the runs grow.

python benchmarks/compare_pairing.py [--ops 100000 1000000]

The tapes are made up, since recording a million ops takes minutes: blocks of ten ops in four sizes, with rows for
the two small sizes. The reference has an extra op in each block, and the fault lies a tenth of the way in.
"""

import time

import numpy as np
import recording

from tensorsan._analyses.compare.programs import Programs
from tensorsan._analyses.compare.side import Side
from tensorsan._census.sketch import SKETCH, SUMS
from tensorsan._report import Frame
from tensorsan._trace.places import SavedPlace, When
from tensorsan._trace.results import Kind, Output, Result, ResultTape

SHAPES = [(4, 64), (4, 256), (1024, 64), (1024, 256)]
FAULTY_LINE = 4


def tape_of(count, *, is_reference):
    values, errors = np.random.default_rng(0), np.random.default_rng(1 + is_reference)
    sums, rows = values.standard_normal((count, SUMS)), values.standard_normal((count, 4, 3), np.float32)
    fault = count // 100 * 10 + FAULTY_LINE - 1
    if not is_reference:
        sums[fault:] += 0.05 * errors.standard_normal((count - fault, SUMS))
        rows[fault:] += 0.05
    tape, places = ResultTape(), [SavedPlace((Frame("model.py", line),)) for line in range(1, 12)]
    extra = errors.standard_normal((count // 10, SUMS))
    tape.sketches = np.zeros(count + len(extra), SKETCH)
    tape.sketches["sums"] = np.concatenate([sums, extra])
    sums = tape.sketches["sums"]
    tape.sketches["squares"], tape.sketches["magnitude"] = np.square(sums).sum(1), np.abs(sums).sum(1)
    tape.sketches["total"], tape.sketches["max_abs"] = sums.sum(1), np.abs(sums).max(1)
    for at in range(count):
        when, shape, line = When("forward", at // 5000), SHAPES[at % 4], at % 10
        parents = (len(tape.results) - 1,) if at else ()
        if is_reference and line == 7:
            slot = count + at // 10
            tape.results.append(
                Result("neg", Kind.COMPUTE, places[10], when, parents, shape, "float32", (), 1e-7, slot, slot)
            )
            parents = (len(tape.results) - 1,)
        if shape[0] == 4:
            tape.rows[len(tape.results)] = rows[at]
        arguments = (int(at == fault and is_reference),)
        tape.results.append(
            Result("mul", Kind.COMPUTE, places[line], when, parents, shape, "float32", arguments, 1e-7, at, at)
        )
    tape.outputs.append(Output("value", "printed", len(tape.results) - 1, places[0], when, shape, "float32", (at, at)))
    return tape


def main():
    parser = recording.argument_parser(__doc__)
    parser.add_argument("--ops", nargs="+", type=int, default=[100_000, 1_000_000])
    options = parser.parse_args()
    recorder = recording.Recorder(__file__, options.results, recording.cpu(), "numpy")
    for count in options.ops:
        tapes = tape_of(count, is_reference=False), tape_of(count, is_reference=True)
        start = time.perf_counter()
        programs = Programs(*(Side(tape, widened=True) for tape in tapes))
        paired = time.perf_counter()
        ((finding, _),) = programs.judge().findings
        end = time.perf_counter()
        assert finding.origin.line == FAULTY_LINE, finding
        times = {"paired": f"{paired - start:.1f} s", "origin named": f"{end - start:.1f} s"}
        recorder.row("pairing", {"results on each side": f"{count:,}"} | times)


if __name__ == "__main__":
    main()
