"""The numbers of ONNX's fields, from onnx.proto."""


class Model:
    IR_VERSION, GRAPH, OPSETS, TRAINING, FUNCTIONS = 1, 7, 8, 20, 25


class Graph:
    NODES, INITIALIZERS, OUTPUTS, SPARSE_INITIALIZERS = 1, 5, 12, 15


class Function:
    NAME, INPUTS, OUTPUTS, NODES, DEFAULTS = 1, 4, 5, 7, 11


class Node:
    INPUTS, OUTPUTS, NAME, OP, ATTRIBUTES = 1, 2, 3, 4, 5


class Attribute:
    NAME, FLOAT, INTEGER, FLOATS, INTEGERS = 1, 2, 3, 7, 8
    TENSORS, GRAPHS, SPARSE_TENSORS = (5, 10), (6, 11), (22, 23)


class Tensor:
    SHAPE, TYPE, NAME, RAW, EXTERNAL, LOCATION = 1, 2, 8, 9, 13, 14
    FLOATS, INT32S, INT64S, DOUBLES, UINT64S = 4, 5, 7, 10, 11


class Others:
    TRAINING_GRAPHS = 1, 2
    SPARSE_VALUES = VALUE_NAME = 1
    ENTRY_KEY, ENTRY_VALUE = 1, 2
