"""Rewrites an ONNX model so that Foveal's library finds its attention, and says what it serves."""

import os
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

DOMAIN = "com.microsoft"
_SERVED = {("", "Attention"), (DOMAIN, "MultiHeadAttention"), (DOMAIN, "GroupQueryAttention")}
#: What exporters put between a softmax and its product with the values.
_PASSING = {"Cast", "Dropout", "Identity", "Mul", "Reshape", "Where"}
_OTHER_FUSIONS = (
    "embed_layer_norm",
    "skip_layer_norm",
    "bias_skip_layer_norm",
    "gelu",
    "bias_gelu",
)
#: Protobuf's limit is 2 GiB.
_LARGEST_FILE = 2_000_000_000


@dataclass(frozen=True)
class Preparation:
    """A prepared model. It also runs without Foveal."""

    model: Any
    #: The names of the nodes that Foveal computes.
    served: tuple[str, ...]
    #: The other attention nodes, each as its name and the reason.
    left: tuple[tuple[str, str], ...]

    def __str__(self) -> str:
        total = len(self.served) + len(self.left)
        lines = [f"Foveal serves {len(self.served)} of {total} attention nodes."]
        for reason, count in Counter(reason for _, reason in self.left).items():
            first = next(name for name, its in self.left if its == reason)
            lines.append(f"  {first}{f' and {count - 1} more' if count > 1 else ''}: {reason}")
        return "\n".join(lines)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Weights of 2 GB or more go into a second file, with `.data` after the model's name."""
        import onnx

        target = Path(path).absolute()
        weights = sum(
            x.ByteSize() for graph in _graphs(self.model.graph) for x in graph.initializer
        )
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            large = weights >= _LARGEST_FILE
            model = _copy(self.model) if large else self.model  # It would lose its weights.
            draft, data = Path(folder, target.name), f"{target.name}.data"
            onnx.save(model, draft, "protobuf", save_as_external_data=large, location=data)
            for written in sorted(Path(folder).iterdir(), reverse=True):
                written.replace(target.with_name(written.name))


def load(model: Any, with_weights: bool = False) -> Any:
    import onnx
    from google.protobuf.message import DecodeError

    if isinstance(model, onnx.ModelProto):
        return model
    try:
        if isinstance(model, bytes):
            return onnx.load_from_string(model)
        return onnx.load(os.fspath(model), load_external_data=with_weights)
    except DecodeError as error:
        raise ValueError(
            "model is not in ONNX's format, expected a .onnx model (for a .ort file, the one that "
            "it is converted from)"
        ) from error


def prepare(model: Any, *, model_type: str = "bert") -> Preparation:
    """Makes the attention of a model into nodes that Foveal's library takes over.

    Attention that is spelled out goes through ONNX Runtime's transformer optimizer, and each
    `com.microsoft.Attention` becomes its projections and a `MultiHeadAttention`.

    Args:
        model: A path, its bytes or an `onnx.ModelProto`, which is not changed.
        model_type: The optimizer's name for the architecture, such as "bert", "gpt2" or "vit".
    """
    loaded = load(model, with_weights=True)
    prepared = _fused(loaded, model_type) if _count_spelled_out(loaded) else None
    if prepared is None:
        prepared = _copy(loaded) if loaded is model else loaded
    opset = max((x.version for x in prepared.opset_import if x.domain == ""), default=0)
    served, left = [], []
    graphs = [*_graphs(prepared.graph), *prepared.functions]
    for graph in graphs:
        reasons = _split_projections(graph, opset)
        for node in graph.node:
            if "Attention" in node.op_type:
                name = node.name or node.output[0]
                reason = reasons.get(node.output[0]) or _why_left(node, opset)
                left.append((name, reason)) if reason else served.append(name)
        spelled_out = f"it is spelled out, and the optimizer for {model_type!r} does not fuse it"
        left += [(node.name or node.output[0], spelled_out) for node in _spelled_out(graph)]
    # The optimizer leaves out this import, which ONNX Runtime needs to find Foveal's operators.
    is_used = any(node.domain == DOMAIN for graph in graphs for node in graph.node)
    if is_used and all(x.domain != DOMAIN for x in prepared.opset_import):
        prepared.opset_import.add(domain=DOMAIN, version=1)
    return Preparation(prepared, tuple(served), tuple(left))


def _copy(model: Any) -> Any:
    copy = type(model)()
    copy.CopyFrom(model)
    return copy


def _graphs(graph: Any) -> Iterator[Any]:
    """Inner ones first, so that rewriting a graph does not copy one that is still to come."""
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)
    yield graph


def _spelled_out(graph: Any) -> list[Any]:
    """The softmaxes whose result is the left side of a matrix product."""
    producers = {name: node for node in graph.node for name in node.output}

    def softmax_before(name: str, steps: int) -> Any:
        node = producers.get(name)
        if node is None or node.op_type == "Softmax":
            return node
        inputs = node.input if node.op_type in _PASSING and steps else []
        return next(filter(None, (softmax_before(x, steps - 1) for x in inputs)), None)

    products = (node for node in graph.node if node.op_type in ("MatMul", "Einsum"))
    return list(filter(None, (softmax_before(node.input[0], 4) for node in products)))


def _count_spelled_out(model: Any) -> int:
    return sum(len(_spelled_out(graph)) for graph in _graphs(model.graph))


def _fused(model: Any, model_type: str) -> Any:
    """A new model, or None if the optimizer finds no attention."""
    from onnxruntime.transformers import optimizer
    from onnxruntime.transformers.fusion_options import FusionOptions

    if model_type not in optimizer.MODEL_TYPES:
        known = ", ".join(optimizer.MODEL_TYPES)
        raise ValueError(f"model_type is {model_type!r}, expected one of {known}")
    best, left = None, _count_spelled_out(model)
    # Its other fusions slow the CPU provider down, but some attention is found only after them.
    for turned_off in _OTHER_FUSIONS, ():
        options = FusionOptions(model_type)
        options.use_multi_head_attention = True
        options.use_raw_attention_mask()  # By default it takes all padding to be on the right.
        for name in turned_off:
            setattr(options, f"enable_{name}", False)
        result = optimizer.optimize_by_fusion(
            _copy(model), model_type, optimization_options=options
        )
        if (count := _count_spelled_out(result.model)) < left:
            result.topological_sort()
            best, left = result.model, count
        if left == 0:
            break
    return best


def _attributes(node: Any) -> dict[str, Any]:
    from onnx.helper import get_attribute_value

    return {x.name: None if x.ref_attr_name else get_attribute_value(x) for x in node.attribute}


def _padded(names: Any, count: int) -> list[str]:
    return [*names, *[""] * count][:count]


def _why_left(node: Any, opset: int) -> str | None:
    """What shows in the graph. A trace has the nodes that are handed over as they run."""
    if (node.domain, node.op_type) not in _SERVED:
        return f"Foveal has no {node.op_type}"
    has_kernel = node.domain == DOMAIN or opset < 25
    if (
        _padded(node.output, 4)[3]
        and has_kernel
        and _attributes(node).get("qk_matmul_output_mode") != 2
    ):
        return "it outputs its scores, for which ONNX Runtime's kernel is faster"
    if node.op_type == "GroupQueryAttention" and any(_padded(node.input, 14)[12:]):
        return "its cache is quantized"
    return None


def _split_projections(graph: Any, opset: int) -> dict[str, str]:
    """Rewrites each com.microsoft.Attention. Returns the reasons of those that stay, by output."""
    reasons = {}
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if (node.domain, node.op_type) != (DOMAIN, "Attention"):
            continue
        if reason := _why_whole(node, graph, opset):
            reasons[node.output[0]] = reason
            continue
        parts = _as_multi_head(node, opset)
        del graph.node[index]
        for part in reversed(parts):
            graph.node.insert(index, part)
    return reasons


def _why_whole(node: Any, graph: Any, opset: int) -> str | None:
    attributes, mask = _attributes(node), _padded(node.input, 4)[3]
    for name in "do_rotary", "past_present_share_buffer":
        if attributes.get(name):
            return f"it has {name}, which ONNX Runtime's CPU provider lacks too"
    if opset < 11 or None in attributes.values():
        return "the model's opset is below 11, or the node's attributes are a function's"
    if mask and not _is_plain_mask(mask, graph):
        return "its mask_index is not known to be lengths [b], or [b, keys] or [b, s, keys]"
    return None


def _is_plain_mask(name: str, graph: Any) -> bool:
    """The other kinds, [2b] and [b, 1, most, most], mean nothing to MultiHeadAttention."""
    producer = next((node for node in graph.node if name in node.output), None)
    if producer is not None and producer.op_type in ("ReduceSum", "EmbedLayerNormalization"):
        return True
    if producer is not None and producer.op_type in ("Cast", "Identity"):
        return _is_plain_mask(producer.input[0], graph)
    declared = [x for x in (*graph.input, *graph.value_info) if getattr(x, "name", None) == name]
    return bool(declared) and len(declared[0].type.tensor_type.shape.dim) in (2, 3)


def _as_multi_head(node: Any, opset: int) -> list[Any]:
    """The runtime folds the split of the weights, and packs each part for its product."""
    import numpy as np
    from onnx import helper, numpy_helper

    nodes: list[Any] = []

    def add(operator: str, inputs: list[str], outputs: int | list[str], **attributes: Any) -> Any:
        if isinstance(outputs, int):
            outputs = [f"{node.output[0]}/foveal_{len(nodes)}_{i}" for i in range(outputs)]
        nodes.append(helper.make_node(operator, inputs, outputs, **attributes))
        return outputs

    def constant(values: Any) -> Any:
        return add("Constant", [], 1, value=numpy_helper.from_array(np.array(values, np.int64)))

    tokens, weights, bias, mask, past, attention_bias = _padded(node.input, 6)
    attributes = _attributes(node)
    if not (sizes := attributes.get("qkv_hidden_sizes")):
        parts = add("Split", [weights], 3, axis=1, **{"num_outputs": 3} if opset >= 18 else {})
    elif opset >= 13:
        parts = add("Split", [weights, *constant(sizes)], 3, axis=1)
    else:
        parts = add("Split", [weights], 3, axis=1, split=sizes)
    inputs = [add("MatMul", [tokens, part], 1)[0] for part in parts] + [bias, mask, attention_bias]
    if past:
        inputs += [add("Gather", [past, *constant(half)], 1)[0] for half in (0, 1)]
    while not inputs[-1]:
        inputs.pop()
    present = _padded(node.output, 2)[1]
    halves = [f"{present}/foveal_{half}" for half in ("key", "value")] if present else []
    kept = ("num_heads", "scale", "unidirectional", "mask_filter_value")
    given = {name: attributes[name] for name in kept if name in attributes}
    outputs = [node.output[0], *halves]
    add("MultiHeadAttention", inputs, outputs, name=node.name or None, domain=DOMAIN, **given)
    if present:
        add(
            "ConcatFromSequence", add("SequenceConstruct", halves, 1), [present], axis=0, new_axis=1
        )
    return nodes
