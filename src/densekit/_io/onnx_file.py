"""An ONNX graph as plain data, and its file. Only writing it needs the `onnx` package."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors

from densekit._io.files import replacing
from densekit._typing import Array

#: Those of ONNX 1.12. Nothing later is needed, and older runtimes refuse what is newer than them.
OPSET, _IR_VERSION = 17, 8
#: Protocol Buffers end at 2 GiB, of which the nodes need a little.
_MOST_BYTES = 2**31 - 2**24

#: An axis has a size, or a name if its size may vary.
Axes = tuple[int | str, ...]


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of a graph. Arithmetic on it adds nodes, and takes numbers and arrays too."""

    graph: "Graph"
    name: str

    def then(self, operator: str, *others: Any, **attributes: Any) -> "Value":
        """An ONNX operator, with this as its first input."""
        return self.graph.node(operator, self, *others, **attributes)

    def cast(self, dtype: Any) -> "Value":
        return self.then("Cast", to=np.dtype(dtype))

    def __add__(self, other: Any) -> "Value":
        return self.then("Add", other)

    def __sub__(self, other: Any) -> "Value":
        return self.then("Sub", other)

    def __mul__(self, other: Any) -> "Value":
        return self.then("Mul", other)

    def __truediv__(self, other: Any) -> "Value":
        return self.then("Div", other)

    def __matmul__(self, other: Any) -> "Value":
        return self.then("MatMul", other)

    def __neg__(self) -> "Value":
        return self.then("Neg")


class _Node(NamedTuple):
    operator: str
    inputs: list[str]
    output: str
    attributes: dict[str, Any]


class _Port(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    axes: Axes


class Graph:
    """Collects nodes. `dtype` is the type of its real numbers."""

    def __init__(self, name: str, dtype: np.dtype[Any]) -> None:
        self.name, self.dtype = name, dtype
        self.nodes: list[_Node] = []
        self.constants: dict[str, Array] = {}
        self.inputs: list[_Port] = []
        self.outputs: list[_Port] = []
        #: Each is stored as JSON.
        self.metadata: dict[str, Any] = {}

    def input(self, name: str, axes: Axes, dtype: Any = None) -> Value:
        self.inputs.append(_Port(name, np.dtype(dtype or self.dtype), axes))
        return Value(self, name)

    def output(self, name: str, value: Value, axes: Axes, dtype: Any = None) -> None:
        self.nodes.append(_Node("Identity", [value.name], name, {}))
        self.outputs.append(_Port(name, np.dtype(self.dtype if dtype is None else dtype), axes))

    def constant(self, values: Any, dtype: Any = None) -> Value:
        with np.errstate(over="ignore"):
            array = np.asarray(values, self.dtype if dtype is None else dtype)
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise ValueError(f"The model has weights that are not finite in {array.dtype}.")
        name = f"constant_{len(self.constants)}"
        self.constants[name] = array
        return Value(self, name)

    def integers(self, values: Any) -> Value:
        return self.constant(values, np.int64)

    def node(self, operator: str, *inputs: Any, **attributes: Any) -> Value:
        """An input that is not a `Value` becomes a real constant."""
        names = [(x if isinstance(x, Value) else self.constant(x)).name for x in inputs]
        name = f"{operator.lower()}_{len(self.nodes)}"
        self.nodes.append(_Node(operator, names, name, attributes))
        return Value(self, name)


def write(path: Path, graph: Graph, written_by: str) -> None:
    if _holds_weights(path):
        raise ValueError(f"The output would overwrite the model file {path}. Give another name.")
    if (size := sum(array.nbytes for array in graph.constants.values())) > _MOST_BYTES:
        raise ValueError(f"The weights take {size / 2**30:.2f} GiB, but an ONNX file holds 2.")
    content = _serialised(graph, written_by)
    with replacing(path) as temporary:
        temporary.write_bytes(content)


def _holds_weights(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        with safetensors.safe_open(path, "np"):
            return True
    except (safetensors.SafetensorError, OSError):
        return False


def _serialised(graph: Graph, written_by: str) -> bytes:
    try:
        from onnx import helper, numpy_helper
    except ImportError as error:
        raise ImportError(
            f"Exporting needs the onnx extra: pip install 'densekit[onnx]' ({error}).", name="onnx"
        ) from error

    def coded(value: Any) -> Any:
        return helper.np_dtype_to_tensor_dtype(value) if isinstance(value, np.dtype) else value

    def declared(ports: list[_Port]) -> list[Any]:
        return [helper.make_tensor_value_info(p.name, coded(p.dtype), p.axes) for p in ports]

    nodes = [
        helper.make_node(operator, inputs, [out], out, **{k: coded(v) for k, v in options.items()})
        for operator, inputs, out, options in graph.nodes
    ]
    constants = [numpy_helper.from_array(array, name) for name, array in graph.constants.items()]
    model = helper.make_model(
        helper.make_graph(
            nodes, graph.name, declared(graph.inputs), declared(graph.outputs), constants
        ),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=_IR_VERSION,
        producer_name="densekit",
        producer_version=written_by,
    )
    helper.set_model_props(model, {key: json.dumps(v) for key, v in graph.metadata.items()})
    return bytes(model.SerializeToString())
