"""Times each front end on a small and a large input, beside what it replaces.

python examples/time_front_ends.py [torch] [jax] [onnx] [--device cuda] [--seconds S]

The two take turns, and each one's best round counts. A small call's time is the host's.
"""

import argparse
import contextlib
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np


class Side(NamedTuple):
    call: Callable[[], Any]
    #: What is in force while it runs.
    setting: Callable[[], Any] = contextlib.nullcontext


#: A name, the side that is replaced, Foveal's, and what waits for a result.
Row = tuple[str, Side, Side, Callable[[Any], Any]]


def torch_rows(device: str) -> Iterator[Row]:
    import torch

    import foveal.flash_attn
    import foveal.torch

    theirs = torch.nn.functional.scaled_dot_product_attention
    ours = foveal.torch.scaled_dot_product_attention
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    normal = partial(torch.randn, device=device, dtype=dtype)
    long = 700 if device == "cpu" else 5600

    def row(name: str, replaced: Callable[[], Any], call: Callable[[], Any] | None = None) -> Row:
        side = Side(call) if call else Side(replaced, foveal.torch.enable)
        return name, Side(replaced), side, lambda _: device == "cpu" or torch.cuda.synchronize()

    q, k, large = normal(1, 2, 1, 64), normal(1, 2, 16, 64), normal(2, 5, long, 80)
    calls = {
        "1 x 16": ((q, k, k), {}),
        "1 x 16, enable_gqa": ((normal(1, 4, 1, 64), k, k), {"enable_gqa": True}),
        "1 x 16, mask": ((q, k, k, normal(1, 1, 1, 16) > -1), {}),
        "7 x 77": ((normal(3, 5, 7, 40), *normal(2, 3, 5, 77, 40)), {}),
        f"{long} x {long}": ((large, large, large), {}),
    }
    for name, (arrays, options) in calls.items():
        yield row(f"SDPA, {name}", *(partial(f, *arrays, **options) for f in (theirs, ours)))
    for name, (arrays, options) in list(calls.items())[::2]:
        yield row(f"Switch, SDPA, {name}", partial(theirs, *arrays, **options))

    def train(x: Any) -> Any:
        return torch.autograd.grad(theirs(x, x, x, is_causal=True), x, x)

    for x in normal(2, 2, 19, 64), normal(2, 5, long, 64):
        yield row(f"Switch, training, {x.shape[2]} tokens", partial(train, x.requires_grad_()))

    layer = torch.nn.TransformerEncoderLayer(192, 4, 384, batch_first=True)
    encoder = torch.no_grad()(
        torch.nn.TransformerEncoder(layer, 2).to(device, dtype).eval().forward
    )
    for tokens in 11, long:
        padding = torch.arange(tokens) >= torch.tensor([[tokens], [tokens // 2]])
        run = partial(encoder, normal(2, tokens, 192), src_key_padding_mask=padding.to(device))
        yield row(f"Switch, TransformerEncoder, {tokens} tokens", run)

    for x in k, large:
        y = x.transpose(1, 2)
        call = partial(foveal.flash_attn.flash_attn_func, y, y, y, causal=True)
        yield row(
            f"flash_attn_func, {x.shape[2]} tokens", partial(theirs, x, x, x, is_causal=True), call
        )

    # PyTorch's side writes the new token without rotating it.
    query, new, caches = normal(1, 1, 4, 64), normal(1, 1, 2, 64), normal(2, 1, 32, 2, 64).unbind()
    rotary, length = (
        normal(2, 32, 32).unbind(),
        torch.tensor([15], dtype=torch.int32, device=device),
    )

    def by_pytorch() -> Any:
        for cache in caches:
            cache[:, 15:16] = new
        used = (x[:, :16].transpose(1, 2) for x in caches)
        return theirs(query.transpose(1, 2), *used, enable_gqa=True)

    given = [query, *caches, new, new, *rotary, length]
    step = partial(foveal.flash_attn.flash_attn_with_kvcache, *given)
    yield row("flash_attn_with_kvcache, 16 keys", by_pytorch, step)


def jax_rows(device: str) -> Iterator[Row]:
    import jax

    import foveal.jax

    def gradient(function: Any) -> Any:
        return jax.grad(lambda x: function(x).astype("float32").sum())

    functions = jax.nn.dot_product_attention, foveal.jax.dot_product_attention
    for tokens in 19, 700 if device == "cpu" else 2800:
        x = jax.random.normal(jax.random.key(0), (2, tokens, 5, 64))
        x = x if device == "cpu" else x.astype("bfloat16")
        causal = [lambda x, f=f: f(x, x, x, is_causal=True) for f in functions]
        for name, (theirs, ours) in ("jit", causal), ("grad", map(gradient, causal)):
            sides = Side(partial(jax.jit(theirs), x)), Side(partial(jax.jit(ours), x))
            yield f"JAX, {name}, {tokens} tokens", *sides, jax.block_until_ready


def onnx_rows(device: str) -> Iterator[Row]:
    import onnx
    import onnxruntime

    import foveal.onnx

    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 23, "com.microsoft" : 1]>
        layer (float[b, s, 400] x) => (float[b, s, 400] y) {
            y = com.microsoft.MultiHeadAttention <num_heads = 5> (x, x, x)
        }""").SerializeToString()

    def side(x: Any, with_foveal: bool) -> Side:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = foveal.num_threads()
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if with_foveal:
            options.register_custom_ops_library(foveal.onnx.library_path(model))
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        return Side(partial(session.run, None, {"x": x}))

    for tokens in 3, 700:
        x = np.random.default_rng(0).standard_normal((2, tokens, 400), np.float32)
        yield f"ONNX Runtime, {tokens} tokens", side(x, False), side(x, True), id


def best_seconds(sides: list[Side], wait: Callable[[Any], Any], options: Any) -> list[float]:
    clock = time.process_time if options.cpu_time else time.perf_counter

    def timed(side: Side, count: int) -> float:
        with side.setting():
            wait(side.call())
            start = clock()
            for _ in range(count):
                result = side.call()
            wait(result)
            return (clock() - start) / count

    best = [timed(side, 1) for side in sides]
    end, rounds = time.perf_counter() + options.seconds, 0
    while rounds < 3 or time.perf_counter() < end:
        # A round is about 2 ms, so that some meet no other process.
        best = [min(old, timed(x, int(2e-3 / old) + 1)) for x, old in zip(sides, best, strict=True)]
        rounds += 1
    return best


def main() -> None:
    groups = {"torch": torch_rows, "jax": jax_rows, "onnx": onnx_rows}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help="the default is all")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each row")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(groups):
        parser.error(f"the group is {unknown.pop()}, expected {', '.join(groups)}")
    warnings.filterwarnings("ignore", ".*nested tensors")
    print("| Call | Replaced, us | Foveal, us | Speedup |\n|---|--:|--:|--:|")
    for group in options.groups or groups:
        for name, *sides, wait in groups[group](options.device):
            before, after = best_seconds(sides, wait, options)
            cells = name, f"{before * 1e6:,.1f}", f"{after * 1e6:,.1f}", f"{before / after:.2f}"
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
