"""Makes attention that is spelled out into ONNX's `Attention`.

ONNX Runtime's optimizer knows whole layers as older exporters wrote them. This reads only the
arithmetic between the two products, so it does not matter how a model makes q, k, v and its mask.
"""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnx.version_converter
import onnxruntime
from onnx import helper

from foveal import _onnx_graphs
from foveal._onnx_graphs import Scope, attributes, graphs, inner_graphs, names_read
from foveal._onnx_patterns import Fill, Pattern, find

_FIRST_OPSET = 23
#: Shape inference reads no initializer that is larger.
_SMALL_BYTES = 1024


def fused(model: Any) -> Any:
    """A new model, or None if it has no such attention or cannot be brought to a later opset."""
    # ONNX's tools serialize a model, which fails beyond 2 GB, so they get none of its weights.
    draft = _onnx_graphs.copy(model)
    weights = [x for x in model.graph.initializer if x.ByteSize() > _SMALL_BYTES]
    _keep(draft.graph.initializer, lambda x: x.ByteSize() <= _SMALL_BYTES)
    inputs = {x.name for x in model.graph.input}
    for x in weights:
        if x.name not in inputs:
            draft.graph.input.append(helper.make_tensor_value_info(x.name, x.data_type, x.dims))
    try:
        draft = onnx.inliner.inline_local_functions(draft)
        if _onnx_graphs.opset(draft) < _FIRST_OPSET:
            draft = onnx.version_converter.convert_version(draft, _FIRST_OPSET)
        # It follows sizes by name, and so would mix up branches that use the same names.
        names = _names(draft)
        draft = onnx.shape_inference.infer_shapes(draft, data_prop=len(set(names)) == len(names))
    except Exception:  # Each has errors of its own for an operator that it does not know.
        return None
    if not _fuse(draft.graph, None, _fresh_names(set(names))) or not _loads(draft):
        return None
    _keep(draft.graph.input, lambda x: x.name in inputs)
    draft.graph.initializer.extend(weights)
    return draft


def _keep(entries: Any, is_kept: Any) -> None:
    for index in reversed(range(len(entries))):
        if not is_kept(entries[index]):
            del entries[index]


def _names(model: Any) -> list[str]:
    return [x for graph in graphs(model.graph) for node in graph.node for x in node.output if x]


def _fresh_names(taken: set[str]) -> Iterator[str]:
    return (name for n in itertools.count() if (name := f"foveal_{n}") not in taken)


def _loads(model: Any) -> bool:
    """The runtime may lack a kernel for another node in the later opset."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    except Exception:
        return False
    return True


def _fuse(graph: Any, outer: Scope | None, names: Iterator[str]) -> int:
    """Rewrites the graph and those inside it, and counts the new nodes."""
    scope = Scope(graph, outer)
    count = sum(_fuse(inner, scope, names) for node in graph.node for inner in inner_graphs(node))
    results = [x.name for x in graph.output]
    readers = Counter([*results, *(name for node in graph.node for name in names_read(node))])
    writer = _Writer(scope, names)
    for node in graph.node:
        if pattern := find(node, scope, readers):
            writer.attention(pattern, node.output[0])
            count += 1
        else:
            writer.nodes.append(node)
    needed, kept = set(results), []
    for node in reversed(writer.nodes):
        if needed.intersection(node.output):
            needed.update(filter(None, names_read(node)))
            kept.append(_onnx_graphs.copy(node))
    del graph.node[:]
    graph.node.extend(reversed(kept))
    needed.update(x.name for x in graph.input)
    _keep(graph.initializer, lambda x: x.name in needed)
    # With the shapes that were inferred, the runtime would make fusions that are slower.
    del graph.value_info[:]
    return count


def _may_broadcast(shapes: list[tuple[Any, ...]]) -> bool:
    """Of q, k, v and the result. Exporters leave the heads to a reshape's -1, so they are taken
    as equal unless the graph says otherwise: a copy of each operand costs a tenth of a layer."""
    if any(len(shape) != 4 for shape in shapes):
        return True
    batches, heads = ({shape[axis] for shape in shapes[:3]} for axis in (0, 1))
    is_widened = any(shapes[0][axis] == 1 != shapes[3][axis] for axis in (0, 1))
    return len(batches) > 1 or (1 in heads and len(heads) > 1) or is_widened


class _Writer:
    """Collects a graph's nodes. It writes equal ones once, so layers share the work on a mask."""

    def __init__(self, scope: Scope, names: Iterator[str]) -> None:
        self.nodes: list[Any] = []
        self._scope, self._names = scope, names
        self._written: dict[str, str] = {}

    def attention(self, found: Pattern, result: str) -> None:
        q, k, v = found.q, self._keys(found.turned_k), found.v
        for operator, factor in found.factors:
            q = self._node(operator, q, factor)
        dtype = helper.tensor_dtype_to_np_dtype(self._scope.element(v))
        mask = self._mask(found, dtype)
        shapes = [self._scope.shape(x) or () for x in (found.q, found.turned_k, v, result)]
        joined = q
        if found.split:
            leading = self._node("Gather", found.split, self._constant(np.arange(2, dtype="i8")))
            q, k, v = (self._regrouped(x, leading) for x in (q, k, v))
        elif _may_broadcast(shapes):
            q, k, v = self._broadcast((q, k, v), mask)
        if mask:  # ONNX Runtime's kernel broadcasts only its batch and heads.
            sizes = [self._node("Shape", x, start=2, end=3) for x in (q, k)]
            mask = self._node("Expand", mask, self._node("Concat", self._ones(2), *sizes, axis=0))
        absent = 4 - len(shapes[-1])
        out = next(self._names) if absent else result
        name = found.softmax.name or found.softmax.output[0]
        inputs = list(filter(None, (q, k, v, mask)))
        self.nodes.append(helper.make_node("Attention", inputs, [out], name, scale=found.scale))
        if found.split:
            out = self._regrouped(out, self._node("Shape", joined, end=1))
            self.nodes.append(helper.make_node("Identity", [out], [result]))
        elif absent:
            axes = self._constant(np.arange(absent, dtype=np.int64))
            self.nodes.append(helper.make_node("Squeeze", [out, axes], [result]))

    def _keys(self, turned: str) -> str:
        scope = self._scope
        shape = scope.shape(turned) or ()
        # PyTorch's exporter turns the keys between two reshapes, which the runtime does not undo.
        last = scope.made_by(turned, "Reshape")
        turn = last and scope.made_by(last.input[0], "Transpose")
        first = turn and scope.made_by(turn.input[0], "Reshape")
        if first and attributes(turn).get("perm") == [0, 2, 1]:
            own, joined = scope.shape(first.input[0]), scope.shape(first.output[0])
            if own == (*shape[:-2], shape[-1], shape[-2]) and joined and joined[1:] == own[-2:]:
                return str(first.input[0])
        rank = len(shape)
        return self._node("Transpose", turned, perm=[*range(rank - 2), rank - 1, rank - 2])

    def _mask(self, found: Pattern, dtype: Any) -> str:
        total = ""
        for mask in found.masks:
            if isinstance(mask, Fill):
                kept = total or self._constant(np.zeros((), dtype))
                total = self._node("Where", *(x or kept for x in mask.inputs))
            else:
                total = self._node("Add", total, mask) if total else mask
        if not total:
            return ""
        # The runtime gives 0 for a row of the lowest value, where the softmax had equal weights.
        lowest = np.finfo(dtype).min
        above = self._constant(np.nextafter(lowest, dtype.type(0)))
        if not found.is_guarded:  # A row of -inf was NaN, so it may be raised too, in one pass.
            return self._node("Clip", total, above)
        return self._node("Where", self._node("Equal", total, self._constant(lowest)), above, total)

    def _broadcast(self, operands: tuple[str, ...], mask: str) -> list[str]:
        """Gives them four axes, with one batch and one number of heads, as `MatMul` did."""
        leading = []
        for x in filter(None, (*operands, mask)):
            padded = self._node("Concat", self._ones(4), self._node("Shape", x), axis=0)
            leading.append(
                self._node("Gather", padded, self._constant(np.arange(-4, -2, dtype="i8")))
            )
        shape = self._node("Concat", self._node("Max", *leading), self._ones(2), axis=0)
        return [self._node("Expand", x, shape) for x in operands]

    def _regrouped(self, x: str, leading: str) -> str:
        shape = self._node("Concat", leading, self._node("Shape", x, start=-2), axis=0)
        return self._node("Reshape", x, shape)

    def _ones(self, count: int) -> str:
        return self._constant(np.ones(count, np.int64))

    def _constant(self, value: Any) -> str:
        return self._node("Constant", value=onnx.numpy_helper.from_array(np.asarray(value)))

    def _node(self, operator: str, *inputs: str, **options: Any) -> str:
        key = repr((operator, inputs, options))
        if key not in self._written:
            self._written[key] = next(self._names)
            self.nodes.append(helper.make_node(operator, inputs, [self._written[key]], **options))
        return self._written[key]
