"""Recognizes attention that an ONNX graph spells out with `MatMul` and `Softmax`."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from onnx import TensorProto

from foveal._onnx_graphs import Scope, attributes

_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16)
#: Adding a number this low to a score is as good as replacing the score with it.
_ABSORBING = -1e9


class Fill(NamedTuple):
    """A `Where` with these inputs, of which None stands for the scores."""

    inputs: tuple[str | None, ...]


@dataclass
class Pattern:
    q: str = ""
    #: With its channels before its tokens.
    turned_k: str = ""
    v: str = ""
    scale: float = 1.0
    #: `Mul` or `Div`, and a number that only a run knows.
    factors: list[tuple[str, str]] = field(default_factory=list)
    #: What is added to the scaled scores or replaces them, in order.
    masks: list[str | Fill] = field(default_factory=list)
    #: Where q, k and v have their heads in the batch and the masks do not, the latter's shape.
    split: str = ""
    softmax: Any = None
    #: Whether a row without keys is made 0.
    is_guarded: bool = False


def find(product: Any, scope: Scope, readers: Counter[str]) -> Pattern | None:
    """The attention that ends in this node, if nothing else reads its scores or weights."""
    if product.domain or product.op_type != "MatMul":
        return None
    found = Pattern(v=product.input[1])
    name = product.input[0]
    while readers[name] == 1 and (
        earlier := _unchanged(name, scope) or _rejoined(name, scope, readers)
    ):
        name = earlier
    if readers[name] != 1:
        return None
    if guarded := _without_nan_guard(name, scope, readers):
        name, found.is_guarded = guarded, True
    if not (softmax := _softmax(name, scope, readers)):
        return None
    found.softmax, scores, own_readers = softmax
    readers = Counter(readers)
    readers[scores] -= own_readers - 1
    if not _up_to_product(scores, found, scope, readers):
        return None
    arrays = found.q, found.turned_k, found.v, product.output[0]
    # Keys of a lower rank are a layer's weights, which each sequence would get a copy of.
    if {len(scope.shape(x) or ()) for x in arrays} not in ({2}, {3}, {4}):
        return None
    if found.split and len(scope.shape(found.q) or ()) != 3:
        return None
    added = [x for x in found.masks if isinstance(x, str)]
    fills = [y for x in found.masks if isinstance(x, Fill) for y in x.inputs[1:] if y]
    given = (*arrays, *added, *fills, *(x for _, x in found.factors))
    elements = set(map(scope.element, given))
    return found if len(elements) == 1 and elements <= {*_FLOATS} else None


def _softmax(weights: str, scope: Scope, readers: Counter[str]) -> tuple[Any, str, int] | None:
    """The softmax over the last axis that gives `weights`, its scores, and how many of its nodes
    read those. One from before opset 13 has been converted to flatten them first."""
    reshape = scope.made_by(weights, "Reshape")
    node = scope.made_by(reshape.input[0] if reshape else weights, "Softmax")
    if node is None or not _is_on_last_axis(node, -1, scope):
        return None
    if reshape is None:
        return node, node.input[0], 1
    flatten, size = (
        scope.made_by(node.input[0], "Flatten"),
        scope.made_by(reshape.input[1], "Shape"),
    )
    if not (flatten and size and size.input == flatten.input and not size.attribute):
        return None
    is_alone = all(readers[x.output[0]] == 1 for x in (flatten, size, node))
    return (node, size.input[0], 2) if is_alone and _is_on_last_axis(flatten, 1, scope) else None


def _is_on_last_axis(node: Any, default: int, scope: Scope) -> bool:
    return attributes(node).get("axis", default) in (-1, len(scope.shape(node.input[0]) or ()) - 1)


def _unchanged(name: str, scope: Scope) -> str | None:
    """The input of a node that passes scores or weights on."""
    node = scope.made_by(name, "Identity", "Cast", "Dropout")
    if node is None or len(node.input) > 2 or len(node.output) > 1:  # A dropout that may train.
        return None
    return node.input[0] if scope.element(name) in _FLOATS else None


def _regroups(node: Any, scope: Scope, ranks: tuple[int, int]) -> bool:
    """Whether it is a reshape between those ranks, and no size says that it moves a row."""
    if node is None:
        return False
    before, after = (scope.shape(x) or () for x in (node.input[0], node.output[0]))
    if (len(before), len(after)) != ranks:
        return False
    sizes = zip(before[-2:], after[-2:], strict=True)
    return not any(isinstance(x, int) and isinstance(y, int) and x != y for x, y in sizes)


def _rejoined(name: str, scope: Scope, readers: Counter[str]) -> str | None:
    """BART and its heirs take the heads out of the batch, in case their weights are returned."""
    join = scope.made_by(name, "Reshape")
    split = join and scope.made_by(join.input[0], "Reshape")
    is_pair = _regroups(join, scope, (4, 3)) and _regroups(split, scope, (3, 4))
    return split.input[0] if is_pair and readers[split.output[0]] == 1 else None


def _without_nan_guard(name: str, scope: Scope, readers: Counter[str]) -> str | None:
    """PyTorch's exporters make a row without keys 0 in this way, as `Attention` does itself."""
    if not (where := scope.made_by(name, "Where")):
        return None
    condition, zero, weights = where.input
    test = scope.made_by(condition, "IsNaN")
    is_guard = test is not None and test.input[0] == weights and scope.number(zero) == 0
    return weights if is_guard and readers[weights] == 2 and readers[condition] == 1 else None


def _up_to_product(
    name: str, found: Pattern, scope: Scope, readers: Counter[str]
) -> Pattern | None:
    """Follows scores back to the product of queries and keys, and notes what is done to them."""
    if readers[name] != 1:
        return None
    if earlier := _unchanged(name, scope):
        return _up_to_product(earlier, found, scope, readers)
    if node := scope.made_by(name, "MatMul"):
        (found.q, of_q), (found.turned_k, of_k) = (_unscaled(x, scope) for x in node.input)
        found.scale = of_q * of_k
        return found
    if not (node := scope.made_by(name, "Add", "Where", "Mul", "Div", "Reshape")):
        return None
    places = {"Where": (1, 2), "Div": (0,), "Reshape": (0,)}.get(node.op_type, (0, 1))
    for place in places:
        if _up_to_product(node.input[place], found, scope, readers):
            if _note(node, place, found, scope):
                return found
            found.masks, found.factors, found.split = [], [], ""
    return None


def _note(node: Any, place: int, found: Pattern, scope: Scope) -> bool:
    """Whether `Attention` can do what this node does to the scores, its input at `place`."""
    if node.op_type == "Reshape":
        if _regroups(node, scope, (3, 4)) and (found.split or not found.masks):
            found.split = found.split or node.input[1]
            return True
        return bool(found.split) and _regroups(node, scope, (4, 3))
    if found.split and len(scope.shape(node.output[0]) or ()) != 4:
        return False
    if node.op_type == "Add":
        # A product with one row or column is a bias, and the other side has the scores.
        own, total = (scope.shape(x) or () for x in (node.input[place], node.output[0]))
        if any(size == 1 != widened for size, widened in zip(own[-2:], total[-2:], strict=False)):
            return False
        found.masks.append(node.input[1 - place])
        return True
    if node.op_type == "Where":
        found.masks.append(Fill(tuple(None if i == place else x for i, x in enumerate(node.input))))
        return (scope.number(node.input[3 - place]) or 0) <= _ABSORBING
    other = node.input[1 - place]
    if factor := _factor(node.op_type, other, scope):
        found.scale *= factor
    elif (shape := scope.shape(other)) is not None and set(shape) <= {1}:
        found.factors.append((node.op_type, other))
    else:
        return False
    return not found.masks


def _factor(operator: str, name: str, scope: Scope) -> float | None:
    """ONNX's `scale` has to be positive."""
    number = scope.number(name)
    if number is None or not 0 < number < math.inf:
        return None
    return number if operator == "Mul" else 1 / number


def _unscaled(name: str, scope: Scope) -> tuple[str, float]:
    node = scope.made_by(name, "Mul", "Div")
    if node is not None and (factor := _factor(node.op_type, node.input[1], scope)):
        return node.input[0], factor
    return name, 1.0
