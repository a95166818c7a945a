"""Rewrites an ONNX model so that Foveal's library finds its attention, and says what it serves."""

import contextlib
import os
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from foveal import _onnx_graphs

DOMAIN = "com.microsoft"
#: The operators of that domain that the library takes over.
OPERATORS = ("Attention", "MultiHeadAttention", "GroupQueryAttention")
_SERVED = {("", "Attention"), *((DOMAIN, name) for name in OPERATORS)}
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
        if not target.parent.is_dir():
            raise FileNotFoundError(f"cannot write {path}: there is no folder {target.parent}")
        weights = sum(
            x.ByteSize()
            for graph in _onnx_graphs.graphs(self.model.graph)
            for x in graph.initializer
        )
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            large = weights >= _LARGEST_FILE
            model = (
                _onnx_graphs.copy(self.model) if large else self.model
            )  # It would lose its weights.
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

    Attention that is spelled out goes through ONNX Runtime's transformer optimizer, and what that
    leaves becomes ONNX's `Attention`.

    Args:
        model: A path, its bytes or an `onnx.ModelProto`, which is not changed.
        model_type: The optimizer's name for the architecture, such as "bert", "gpt2" or "vit".
    """
    loaded = load(model, with_weights=True)
    prepared = loaded
    if _count_spelled_out(prepared):
        prepared = _optimized(prepared, model_type) or prepared
    if _count_spelled_out(prepared):
        from foveal._onnx_fusion import fused  # It imports ONNX and its runtime.

        prepared = fused(prepared) or prepared
    if prepared is model:
        prepared = _onnx_graphs.copy(model)
    _import_domain(prepared)
    opset = _onnx_graphs.opset(prepared)
    served, left = [], []
    for graph in (*_onnx_graphs.graphs(prepared.graph), *prepared.functions):
        for node in graph.node:
            if "Attention" in node.op_type:
                name = node.name or node.output[0]
                reason = _why_left(node, opset)
                left.append((name, reason)) if reason else served.append(name)
        spelled_out = (
            f"it is spelled out, and neither Foveal nor the {model_type!r} optimizer fuses it"
        )
        left += [(node.name or node.output[0], spelled_out) for node in _spelled_out(graph)]
    return Preparation(prepared, tuple(served), tuple(left))


def _import_domain(model: Any) -> None:
    """The optimizer leaves out this import, which ONNX Runtime needs to find Foveal's operators."""
    graphs = *_onnx_graphs.graphs(model.graph), *model.functions
    is_used = any(node.domain == DOMAIN for graph in graphs for node in graph.node)
    if is_used and all(x.domain != DOMAIN for x in model.opset_import):
        model.opset_import.add(domain=DOMAIN, version=1)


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
    return sum(len(_spelled_out(graph)) for graph in _onnx_graphs.graphs(model.graph))


def _count_fused(model: Any) -> int:
    graphs = _onnx_graphs.graphs(model.graph)
    return sum("Attention" in node.op_type for graph in graphs for node in graph.node)


def _optimized(model: Any, model_type: str) -> Any:
    """A new model, or None if the optimizer finds no attention."""
    from onnxruntime.transformers import optimizer
    from onnxruntime.transformers.fusion_options import FusionOptions

    if model_type not in optimizer.MODEL_TYPES:
        known = ", ".join(optimizer.MODEL_TYPES)
        raise ValueError(f"model_type is {model_type!r}, expected one of {known}")
    best, left = None, _count_spelled_out(model)
    total = left + _count_fused(model)
    # Its other fusions slow the CPU provider down, but some attention is found only after them.
    for turned_off in _OTHER_FUSIONS, ():
        options = FusionOptions(model_type)
        options.use_multi_head_attention = True
        options.use_raw_attention_mask()  # By default it takes all padding to be on the right.
        for name in turned_off:
            setattr(options, f"enable_{name}", False)
        try:
            with contextlib.redirect_stdout(None):  # It prints of failures that it gets over.
                result = optimizer.optimize_by_fusion(
                    _onnx_graphs.copy(model), model_type, optimization_options=options
                )
        except Exception:  # It fails in its own ways on graphs that it does not expect.
            continue
        count = _count_spelled_out(result.model)
        # It may drop a node that holds graphs, as in a decoder that is merged with an `If`.
        is_whole = count + _count_fused(result.model) == total
        if is_whole and count < left:
            result.topological_sort()
            _import_domain(result.model)
            # It drops the inputs that no node reads, which a program still feeds.
            kept = {x.name for x in (*result.model.graph.input, *model.graph.initializer)}
            result.model.graph.input.extend(x for x in model.graph.input if x.name not in kept)
            best, left = result.model, count
        if left == 0:
            break
    return best


def _padded(names: Any, count: int) -> list[str]:
    return [*names, *[""] * count][:count]


def _why_left(node: Any, opset: int) -> str | None:
    """What shows in the graph. A trace has the nodes that are handed over as they run."""
    if (node.domain, node.op_type) not in _SERVED:
        return f"Foveal has no {node.op_type}"
    has_kernel = node.domain == DOMAIN or opset < 25
    attributes, inputs = _onnx_graphs.attributes(node), _padded(node.input, 7)
    may_hide = attributes.get("is_causal") or inputs[3] or inputs[6]
    keeps_scores = attributes.get("qk_matmul_output_mode") == 2 and may_hide
    if _padded(node.output, 4)[3] and has_kernel and not keeps_scores:
        return "it outputs its scores, for which ONNX Runtime's kernel is faster"
    if node.op_type == "GroupQueryAttention" and any(_padded(node.input, 14)[12:]):
        return "its cache is quantized"
    return None
