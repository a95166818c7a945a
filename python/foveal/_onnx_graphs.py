"""Reading ONNX's graphs."""

from collections import ChainMap
from collections.abc import Iterator
from typing import Any, NamedTuple


def copy(model: Any) -> Any:
    result = type(model)()
    result.CopyFrom(model)
    return result


def inner_graphs(node: Any) -> list[Any]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def graphs(graph: Any) -> Iterator[Any]:
    """Inner ones first, so that rewriting a graph does not copy one that is still to come."""
    for node in graph.node:
        for inner in inner_graphs(node):
            yield from graphs(inner)
    yield graph


def attributes(node: Any) -> dict[str, Any]:
    from onnx.helper import get_attribute_value

    return {x.name: None if x.ref_attr_name else get_attribute_value(x) for x in node.attribute}


def opset(model: Any) -> int:
    return int(max((x.version for x in model.opset_import if x.domain == ""), default=0))


def names_read(node: Any) -> list[str]:
    """Its inputs, and whatever the graphs inside it read or return."""
    names = list(node.input)
    for inner in inner_graphs(node):
        names += [x.name for x in inner.output]
        names += [name for other in inner.node for name in names_read(other)]
    return names


class Type(NamedTuple):
    element: int
    #: Numbers and symbols. An unknown size is an object that equals no other.
    shape: tuple[Any, ...] | None


class Scope:
    """What a graph knows of its values, and of those in the graphs around it."""

    def __init__(self, graph: Any, outer: "Scope | None" = None) -> None:
        self._producers = {name: node for node in graph.node for name in node.output}
        declared = (*graph.value_info, *graph.input, *graph.output)
        types = {x.name: _type(x.type.tensor_type) for x in declared}
        types |= {x.name: Type(x.data_type, tuple(x.dims)) for x in graph.initializer}
        constants = {x.name: x for x in graph.initializer}
        constants |= {x.name: None for x in graph.input}  # A run may replace its initializer.
        for node in graph.node:
            if node.op_type == "Constant":
                constants[node.output[0]] = attributes(node).popitem()[1]
        self._types: ChainMap[str, Type] = ChainMap(types, *(outer._types.maps if outer else ()))
        self._constants: ChainMap[str, Any] = ChainMap(
            constants, *(outer._constants.maps if outer else ())
        )

    def made_by(self, name: str, *operators: str) -> Any:
        """The node of this graph that gives `name`, if it is one of those standard operators."""
        node = self._producers.get(name)
        return node if node is not None and not node.domain and node.op_type in operators else None

    def element(self, name: str) -> int:
        return self._types[name].element if name in self._types else 0

    def shape(self, name: str) -> tuple[Any, ...] | None:
        return self._types[name].shape if name in self._types else None

    def number(self, name: str) -> float | None:
        """The value of a constant with one element."""
        import onnx

        if node := self.made_by(name, "Identity"):
            return self.number(node.input[0])
        value = self._constants.get(name)
        if isinstance(value, onnx.TensorProto) and set(value.dims) <= {1}:
            value = onnx.numpy_helper.to_array(value).item()
        return value if isinstance(value, float) else None


def _type(tensor: Any) -> Type:
    def size(axis: Any) -> Any:
        return axis.dim_value if axis.dim_value > 0 else axis.dim_param or object()

    shape = tuple(map(size, tensor.shape.dim)) if tensor.HasField("shape") else None
    return Type(tensor.elem_type, shape)
