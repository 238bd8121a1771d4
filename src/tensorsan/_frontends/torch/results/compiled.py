"""Records the calls of Inductor's graphs: as a whole, or kernel by kernel with the lines that each kernel fuses."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from types import FrameType
from typing import Any

from tensorsan._frontends.torch.inductor import candidates, private
from tensorsan._frontends.torch.inductor.compiled_graph import CompiledGraph
from tensorsan._frontends.torch.inductor.notes import note_while_compiling
from tensorsan._frontends.torch.inductor.wrapper import Kernel, running
from tensorsan._frontends.torch.op_context import At
from tensorsan._frontends.torch.patches import Watch
from tensorsan._frontends.torch.results.frontend import TorchResults
from tensorsan._frontends.torch.results.memory import parts_of
from tensorsan._imports import when_imported
from tensorsan._patching import replace
from tensorsan._trace.places import Place
from tensorsan._views.pytrees import flatten

_NAME = "compiled code"
_graphs: dict[int, CompiledGraph] = {}


def install(frontend: TorchResults) -> None:
    def configure(config: Any) -> None:
        # Inductor draws other random numbers than eager ops do, and a CUDA graph would hide its kernels.
        frontend.restore.enter_context(config.patch(fallback_random=True))
        frontend.restore.callback(when_imported(private.GRAPH_TREES, without_graphs))

    def without_graphs(module: Any) -> None:
        frontend.restore.callback(replace(module, private.MAKE_GRAPHS, lambda model, *args, **kwargs: model))

    if frontend.recording.kernels:
        frontend.restore.callback(note_while_compiling())
        frontend.restore.callback(when_imported(private.CONFIG, configure))


def call(frontend: TorchResults, frame: FrameType, compiled: Any, inputs: list[Any]) -> Watch:
    ops = frontend.ops
    with frontend.paused():
        if (graph := _graphs.get(id(compiled))) is None:
            graph = _graphs[id(compiled)] = CompiledGraph(compiled)
            weakref.finalize(compiled, _graphs.pop, id(compiled), None).atexit = False
        site, when = frontend.at(frame, _NAME)
        at = site, when._replace(phase="backward") if graph.artifacts.backward else when
        parents = tuple(ops.dataflow.read(tensor, at) for tensor in parts_of(inputs))
        mutated = parts_of(inputs[position] for position in graph.artifacts.mutated)
        for tensor in mutated if ops.before_write else ():
            ops.before_write(tensor)  # type: ignore[misc]
        # The graph empties the list, to free each input early.
        del inputs
        launches, outer = _Launches(frontend, graph, at), running.listener
        wrappers = [each for each in graph.wrappers if frontend.recording.kernels and not each.installed]
        running.listener = launches
        try:
            for wrapper in wrappers:
                wrapper.set_installed(True)
            result = yield
        finally:
            running.listener = outer
            for wrapper in wrappers:
                wrapper.set_installed(False)
        made = [each for each in parts_of(flatten([result])) if not launches.count or ops.dataflow.is_input(each)]
        ops.wrote_unseen([*made, *(() if launches.count else mutated)], _NAME, at, parents)


class _Launches:
    def __init__(self, frontend: TorchResults, graph: CompiledGraph, at: At) -> None:
        self._frontend, self._graph, self._at = frontend, graph, at
        self.wrappers = graph.wrappers
        self.count = 0

    def launching(self, reads: Sequence[Any], overwritten: Sequence[Any]) -> None:
        pass

    def returning(self) -> None:
        pass

    def launched(self, kernel: Kernel, reads: Sequence[Any], writes: Sequence[Any]) -> None:
        frontend, self.count = self._frontend, self.count + 1
        with frontend.session.record_tracer_errors(kernel.name):
            dataflow, places = frontend.ops.dataflow, self._places(kernel)
            parents = tuple(dataflow.read(tensor, self._at) for tensor in parts_of(flatten(reads)))
            at: Any = places[-1], self._at[1]
            for result in frontend.ops.wrote_unseen(
                parts_of(flatten(writes))[: kernel.results], kernel.name, at, parents
            ):
                frontend.writer.tape.fused[result] = places

    def _places(self, kernel: Kernel) -> tuple[Place, ...]:
        graph, site = self._graph, self._at[0]
        lines = graph.lines(site)
        nodes = candidates.nodes_of(kernel, graph.graph, lines) if graph.graph else []
        places = [lines.place_of(node, kernel.line) for node in nodes] or lines.noted_between(kernel.after, kernel.line)
        return tuple(dict.fromkeys(places)) or (site,)
