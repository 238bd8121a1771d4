"""ONNX: initializers, constants and attributes, in every subgraph and function, inline or in external files."""

from __future__ import annotations

import math
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

from tensorsan import formats
from tensorsan._files import errors, kinds, names
from tensorsan._files.extents import as_index, dense, dense_bytes, stored_as
from tensorsan._files.listing import Listing, joined
from tensorsan._files.readers.onnx_fields import Attribute, Function, Graph, Model, Node, Others, Tensor
from tensorsan._files.readers.onnx_uses import Uses
from tensorsan._files.readers.protobuf import Message, Reader, Value, fixed_values, varint_values
from tensorsan._files.regions import Region, decoded
from tensorsan._views.piece import Index
from tensorsan.formats import Format

_STRING = 8
_TYPED_FIELDS = {
    **dict.fromkeys(("float32", "complex64"), Tensor.FLOATS),
    **dict.fromkeys(("float64", "complex128"), Tensor.DOUBLES),
    **dict.fromkeys(("uint32", "uint64"), Tensor.UINT64S),
    "int64": Tensor.INT64S,
}


def read(region: Region, listing: Listing, name: str) -> None:
    with region.open() as cursor:
        model = Reader(cursor).message(region)
        if Model.GRAPH not in model.fields:
            raise errors.UnreadableError("a protobuf with no ONNX graph: it is cut short, or in another format")
        walk = _Walk(listing, name, Uses(region))
        for graph in model.messages(Model.GRAPH):
            walk.graph(graph)
        for training in model.messages(Model.TRAINING):
            for number in Others.TRAINING_GRAPHS:
                for graph in training.messages(number):
                    walk.graph(graph)
        for function in model.messages(Model.FUNCTIONS):
            owner = function.text(Function.NAME)
            for node in function.messages(Function.NODES):
                walk.node(node, owner)
            for attribute in function.messages(Function.DEFAULTS):
                walk.attribute(attribute, joined(owner, attribute.text(Attribute.NAME)), constant=False)
        walk.note_short_files()
        # The opsets are written after the graph.
        if model.integer(Model.IR_VERSION) >= 3 and Model.OPSETS not in model.fields:
            raise errors.cut_short(4)


class _Walk:
    def __init__(self, listing: Listing, prefix: str, uses: Uses) -> None:
        self._listing, self._prefix, self._uses = listing, prefix, uses
        self._external: dict[str, Region | None] = {}
        self._missing: dict[str, int] = {}

    def graph(self, graph: Message, scope: str = "") -> None:
        for tensor in graph.messages(Graph.INITIALIZERS):
            with self._holding(joined(scope, tensor.text(Tensor.NAME))) as name:
                self._tensor(tensor, name)
        for sparse in graph.messages(Graph.SPARSE_INITIALIZERS):
            for values in sparse.messages(Others.SPARSE_VALUES):
                self._tensor(values, joined(scope, joined(values.text(Tensor.NAME), "values")))
        for node in graph.messages(Graph.NODES):
            self.node(node, scope)

    def node(self, node: Message, scope: str) -> None:
        if Node.ATTRIBUTES not in node.fields:
            return
        op = node.text(Node.OP)
        constant = op == "Constant"
        name = joined(scope, node.text(Node.OUTPUTS) or node.text(Node.NAME))
        for attribute in node.messages(Node.ATTRIBUTES):
            full = name if constant else joined(name, attribute.text(Attribute.NAME))
            with self._holding(name) if op in ("Constant", "ConstantOfShape") else nullcontext():
                self.attribute(attribute, full, constant, scope)

    @contextmanager
    def _holding(self, value: str) -> Iterator[str]:
        """The tensors that are listed meanwhile are that value of the graph."""
        start = len(self._listing.tensors)
        yield value
        for tensor in self._listing.tensors[start:]:
            tensor.purpose = partial(self._uses.purpose, value)

    def attribute(self, attribute: Message, name: str, constant: bool, scope: str = "") -> None:
        fields = attribute.fields
        for number in Attribute.TENSORS:
            for tensor in attribute.messages(number):
                self._tensor(tensor, name)
        for number in Attribute.SPARSE_TENSORS:
            for values in (
                values for sparse in attribute.messages(number) for values in sparse.messages(Others.SPARSE_VALUES)
            ):
                self._tensor(values, joined(name, "values"))
        for number in Attribute.GRAPHS:
            for graph in attribute.messages(number):
                self.graph(graph, scope)
        # Classical models keep their weights in lists of floats.
        if floats := attribute.regions(Attribute.FLOATS):
            self._typed(name, formats.get("float32"), (sum(each.size for each in floats) // 4,), [*floats], fixed=True)
        for value in attribute.regions(Attribute.FLOAT)[-1:]:
            if constant:
                self._typed(name, formats.get("float32"), (), [value], fixed=True)
            else:
                self._listing.add_number(joined(self._prefix, name), *struct.unpack("<f", value.head(4)))
        if constant and Attribute.INTEGER in fields:
            self._typed(name, formats.get("int64"), (), fields[Attribute.INTEGER], fixed=False)
        if constant and Attribute.INTEGERS in fields:
            count = sum(map(len, varint_values(fields[Attribute.INTEGERS], 1)))
            self._typed(name, formats.get("int64"), (count,), fields[Attribute.INTEGERS], fixed=False)

    def _tensor(self, tensor: Message, name: str) -> None:
        if (code := tensor.integer(Tensor.TYPE)) == _STRING:
            return
        with self._listing.reading(joined(self._prefix, name)):
            try:
                format = formats.get(code, "onnx")
            except ValueError:
                raise errors.UnreadableError(f"its type, {code}, is unknown to tensorsan") from None
            shape, stored = as_index(tensor.integers(Tensor.SHAPE)), stored_as(format)
            size = dense_bytes(stored, shape)
            if tensor.integer(Tensor.LOCATION):
                region = self._external_data(tensor, size)
            elif raw := tensor.regions(Tensor.RAW):
                region = raw[-1]
            else:
                field = _TYPED_FIELDS.get(format.name, Tensor.INT32S)
                self._typed(name, format, shape, tensor.fields.get(field, []), field in (Tensor.FLOATS, Tensor.DOUBLES))
                return
            if region is not None:
                if region.size != size:
                    raise errors.damaged(f"it has {region.size:,} bytes, but its shape and type take {size:,}")
                self._listing.add(joined(self._prefix, name), dense(region, stored, shape))

    def _typed(self, name: str, format: Format, shape: Index, values: list[Value], fixed: bool) -> None:
        """Values in a repeated field: floats of a `fixed` width, or else varints."""
        # A varint holds one value of 6 bits, but a whole byte of narrower ones.
        stored = stored_as(format, packed=format.bits != 6)
        size, width = dense_bytes(stored, shape), max(format.bits // 8, 1)
        held = sum(1 if isinstance(value, int) else value.size for value in values)
        if held != size if fixed else held * width < size:
            raise errors.damaged(f"it does not have the {math.prod(shape):,} values of its shape")
        if fixed and len(values) == 1 and isinstance(values[0], Region):
            region = values[0]
        else:
            region = decoded(partial(fixed_values, values) if fixed else partial(varint_values, values, width), size)
        self._listing.add(joined(self._prefix, name), dense(region, stored, shape))

    def _external_data(self, tensor: Message, size: int) -> Region | None:
        """Return None for a fault of the file as a whole, which is noted once."""
        pairs = tensor.messages(Tensor.EXTERNAL)
        entries = {pair.text(Others.ENTRY_KEY): pair.text(Others.ENTRY_VALUE) for pair in pairs}
        location = entries.get("location", "")
        if location not in self._external:
            self._external[location] = None
            with self._listing.reading(f"external data {location}"):
                if self._listing.depth > 1:
                    raise errors.UnreadableError("it lies in an archive; unpack that first")
                path = names.beside(self._listing.path, location, raw=True)
                if not os.path.lexists(path):
                    raise errors.UnreadableError("the file is missing")
                whole = self._listing.file(path).whole()
                kinds.refuse_stand_in(whole)
                self._external[location] = whole
        if (file := self._external[location]) is None:
            return None
        offset, length = int(entries.get("offset") or 0), int(entries.get("length") or size)
        if offset + length > file.size:
            self._missing[location] = max(self._missing.get(location, 0), offset + length - file.size)
            return None
        return file.part(offset, length)

    def note_short_files(self) -> None:
        for location, missing in self._missing.items():
            self._listing.fail(str(errors.cut_short(missing, exact=True)), f"external data {location}")
