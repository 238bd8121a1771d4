"""Unpacks the weights of MatMulNBits, so that they go on the tape as codes and a shadow can undo their rounding."""

from __future__ import annotations

import numpy as np

from tensorsan._frontends.host_results.recorder import HostRecorder
from tensorsan._frontends.host_results.values import HostOp, Operand, Shadowed, WideResults
from tensorsan._frontends.onnx.plan import PlanStep
from tensorsan._trace.results import Array


class PackedNodes:
    def __init__(self, host: HostRecorder) -> None:
        self._host = host
        self._opened: dict[tuple[PlanStep, Shadowed], tuple[Operand, Operand]] = {}

    def open(self, step: PlanStep, op: HostOp) -> None:
        """Give the op its codes and zero points as parents, and its formula if the shadow is not to round."""
        if step.op != "com.microsoft.MatMulNBits" or not (shadows := self._host.shadows):
            return
        given = dict(zip((at for at, name in enumerate(step.inputs) if name), op.operands, strict=True))
        # The fifth input reorders the columns.
        if 4 in given or step.attributes["K"] % step.attributes["block_size"]:
            return
        if (key := (step, given[1].known)) not in self._opened:
            self._opened[key] = self._unpack(step, op, given[1].real, given[3].real if 3 in given else None)
        codes, zero = self._opened[key]
        operands = given[0], codes, given[2], zero, *([given[5]] if 5 in given else [])
        op.parents = [each.known.result for each in operands]

        def run(_: object) -> WideResults:
            x, exact, scales, zeros, *bias = (shadows.of(each)[0] for each in operands)
            weight = (exact.reshape(zeros.size, -1) - zeros.reshape(-1, 1)) * scales.reshape(-1, 1)
            return WideResults([x @ weight.reshape(exact.shape).T + sum(bias)])

        op.run_unrounded = run if self._host.writer.unrounding else None

    def _unpack(self, step: PlanStep, op: HostOp, packed: Array, zero: Array | None) -> tuple[Operand, Operand]:
        rows, bits = step.attributes["N"], step.attributes.get("bits", 4)
        blocks = step.attributes["K"] // step.attributes["block_size"]
        if zero is None:
            zero = np.full((rows, blocks), 2.0 ** (bits - 1))
        elif zero.dtype == np.uint8:
            zero = _unpacked(zero, rows, bits)[:, :blocks]
        codes, zero = _unpacked(packed, rows, bits), zero.astype(np.float32)
        return (
            Operand(codes, self._host.add_input("initializer", codes, op.at, step.inputs[1])),
            Operand(zero, self._host.add_input("initializer", zero, op.at)),
        )


def _unpacked(packed: Array, rows: int, bits: int) -> Array:
    """The low bits of a byte come first."""
    codes = packed.reshape(rows, -1, 1) >> np.arange(0, 8, bits, dtype=np.uint8) & np.uint8(2**bits - 1)
    return codes.reshape(rows, -1)
