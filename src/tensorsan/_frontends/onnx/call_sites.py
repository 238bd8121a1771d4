"""Where a node came from: the module and the source lines that its exporter recorded."""

from __future__ import annotations

import ast
import re

from onnx import NodeProto

from tensorsan._report import Frame
from tensorsan._trace.frames import is_users
from tensorsan._trace.places import Place

# PyTorch's exporter writes a Python traceback. Its TorchScript exporter writes the innermost frame first, if verbose.
_STACK, _SCOPES = "pkg.torch.onnx.stack_trace", "pkg.torch.onnx.name_scopes"
_PYTHON_FRAME = re.compile(r'File "(.+)", line (\d{1,9}), in (.+)(?:\n +(?!File ")(\S.*))?')
_TORCHSCRIPT_FRAME = re.compile(r"^(.+)\((\d{1,9})\): (\S+)$", re.MULTILINE)


class NodePlace(Place):
    def __init__(self, node: NodeProto) -> None:
        self.node = node.name
        self._proto = node

    def read_frames(self) -> tuple[Frame, ...]:
        frames = _PYTHON_FRAME.findall(self._recorded(_STACK) or self._proto.doc_string)
        frames = frames or [(*frame, "") for frame in reversed(_TORCHSCRIPT_FRAME.findall(self._proto.doc_string))]
        return tuple(Frame(file, int(line), function, text, is_users(file)) for file, line, function, text in frames)

    def module(self) -> str | None:
        try:
            # The paths of the modules from the outermost in, and last the op's own name.
            return str(ast.literal_eval(self._recorded(_SCOPES))[-2]) or None
        except (SyntaxError, ValueError, LookupError, TypeError):
            name = self._proto.name
            return ".".join(name.split("/")[1:-1]) or None if name.startswith("/") else None

    def _recorded(self, key: str) -> str:
        return next((entry.value for entry in self._proto.metadata_props if entry.key == key), "")
