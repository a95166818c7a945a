"""Which calls the switch leaves to PyTorch, and how it tells a trace of them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from foveal import _core
from foveal._frameworks import Description
from foveal._operators import Options

_COMPILERS_TYPES = (FakeTensor, FunctionalTensor)
_SHORT_NAMES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16", "float64": "f64"}


def reason(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float = 0
) -> str | None:
    """What stands in the way on PyTorch's side. What Foveal serves is for `refusal` to say."""
    if not torch.backends.cuda.flash_sdp_enabled():
        return "sdpa_kernel asks for another kernel than flash attention"
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return "a transform of torch.func or forward-mode differentiation is active"
    if dropout and _is_in_reentrant_checkpoint():
        return (
            "a reentrant checkpoint has to drop the same weights again, with or without the switch"
        )
    for x in query, key, value, mask:
        if x is None:
            continue
        if type(x) in _COMPILERS_TYPES:
            if torch._guards.CompileContext.try_get() is None or torch.compiler.is_exporting():
                return "the program is being exported or traced, and keeps PyTorch's operator"
            if not x.is_nested and any(map(_depends_on_data, x.shape[-3:])):
                return "a compiled program computes a number of heads or tokens from its data"
        elif torch._C._dispatch_keys(x).has(torch._C.DispatchKey.Python):
            return f"an input is a {type(x).__name__}"
        if x.is_nested or x.layout != torch.strided:
            return "an input is nested or sparse"
        if not (x.is_cpu or x.is_cuda):
            return f"an input is on {x.device}"
    if not query.dtype == key.dtype == value.dtype:
        return "query, key and value differ in dtype"
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, query.dtype):
        return f"the mask has dtype {mask.dtype}"
    return None


def _depends_on_data(size: Any) -> bool:
    """The compiler cannot tell whether such a size is 0 or 1, as the result's strides need."""
    return isinstance(size, torch.SymInt) and size.node.hint is None


def _is_in_reentrant_checkpoint() -> bool:
    """Its first run is within an autograd function, and its second within a backward pass. So is
    the second run of any other checkpoint, which has hooks of its own."""
    if torch._C._current_graph_task_id() == -1:
        return not torch._C._is_fwd_grad_enabled()
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks is None or "_recomputation_hook" not in getattr(hooks[0], "__qualname__", "")


def refusal(q: Tensor, k: Tensor, v: Tensor, options: Options) -> str | None:
    """Why Foveal would refuse the call, or its backward pass if one may follow."""
    tensors = [q, k, v, *(x for x in options.values() if isinstance(x, Tensor))]
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    bias_gradient = trains and options.get("bias") is not None and options["bias"].requires_grad
    if any(type(x) in _COMPILERS_TYPES for x in tensors):
        q, k, v = map(_described, (q, k, v))
        options = {name: _described(x) for name, x in options.items()}
    if "dropout" in options:  # The call draws its seed when it runs.
        options = {**options, "dropout_seed": 0}
    with torch.no_grad():
        return _core.refusal(q, k, v, options, trains, bias_gradient)


def _described(x: Any) -> Any:
    """A compiler's tensors have no memory, and their sizes may be symbols."""
    if not isinstance(x, Tensor):
        return _example(x)
    backend = "cpu" if x.is_cpu else "hip" if torch.version.hip else "cuda"
    address = (1 << 32) + _example(x.storage_offset()) * x.element_size()
    shape, strides = (tuple(map(_example, sizes)) for sizes in (x.shape, x.stride()))
    return Description(address, backend, x.device.index or 0, _dtype_name(x), shape, strides)


def _example(number: Any) -> Any:
    """The value that a symbol had in the call being compiled. Reading it adds no guard."""
    if not isinstance(number, (torch.SymInt, torch.SymFloat)):
        return number
    return 64 if number.node.hint is None else number.node.hint


def _dtype_name(x: Tensor) -> str:
    return str(x.dtype).removeprefix("torch.")


def padded_shape(x: Tensor, axes: int) -> list[int]:
    """With at least that many axes. A nested tensor's is that of its longest entries."""
    if x.is_nested and x.layout == torch.strided:
        shape = [x.size(0), *x._nested_tensor_size().amax(0).tolist()] if x.size(0) else [0]
    else:
        shape = [_example(size) if not x.is_nested or type(size) is int else 0 for size in x.shape]
    return [1] * (axes - len(shape)) + shape


def note(
    reason: str, query: Tensor, sizes: Callable[[], list[int]], features: dict[str, bool]
) -> None:
    """`sizes` gives b, sq, sk, h, hkv, d and dv."""
    if not _core.is_tracing():
        return
    if type(query) in _COMPILERS_TYPES:
        reason += " (counted when traced, and not when run)"
    dtype = _SHORT_NAMES.get(_dtype_name(query), _dtype_name(query))
    used = [name for name, is_used in features.items() if is_used]
    _core.trace_left_call(f"Left to PyTorch: {reason}.", str(query.device), dtype, sizes(), used)
