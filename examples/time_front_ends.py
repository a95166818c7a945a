"""Times each front end on a small and a large input, beside what it replaces.

python examples/time_front_ends.py [GROUP...] [--device cuda] [--seconds S]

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
    import foveal.flash_attn_interface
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

    def train(function: Any, *inputs: Any) -> Any:
        out = function(*inputs, is_causal=True, enable_gqa=True)
        return torch.autograd.grad(out, inputs, inputs[0])

    for tokens, heads in (19, 4), (700, 8) if device == "cpu" else (2048, 32):
        inputs = [normal(1, tokens, n, 64).transpose(1, 2) for n in (heads, *[heads // 4] * 2)]
        steps = [partial(train, f, *(x.requires_grad_() for x in inputs)) for f in (theirs, ours)]
        yield row(f"SDPA, training, {tokens} tokens", *steps)
        yield row(f"Switch, training, {tokens} tokens", steps[0])

    layer = torch.nn.TransformerEncoderLayer(192, 4, 384, batch_first=True)
    encoder = torch.no_grad()(
        torch.nn.TransformerEncoder(layer, 2).to(device, dtype).eval().forward
    )
    for tokens in 11, long:
        padding = torch.arange(tokens) >= torch.tensor([[tokens], [tokens // 2]])
        run = partial(encoder, normal(2, tokens, 192), src_key_padding_mask=padding.to(device))
        yield row(f"Switch, TransformerEncoder, {tokens} tokens", run)

    for version, module in (2, foveal.flash_attn), (3, foveal.flash_attn_interface):
        for x in k, large:
            call = partial(module.flash_attn_func, *[x.transpose(1, 2)] * 3, causal=True)
            name = f"FlashAttention-{version}, {x.shape[2]} tokens"
            yield row(name, partial(theirs, x, x, x, is_causal=True), call)

    # PyTorch's side writes the new token without rotating it.
    def by_pytorch(query: Any, k_cache: Any, v_cache: Any, new: Any, keys: int) -> Any:
        k_cache[:, keys - 1 : keys] = v_cache[:, keys - 1 : keys] = new
        used = (x[:, :keys].transpose(1, 2) for x in (k_cache, v_cache))
        return theirs(query.transpose(1, 2), *used, enable_gqa=True)

    for batch, keys in (1, 16), (3, 5 * long):
        query, new = normal(batch, 1, 8, 64), normal(batch, 1, 2, 64)
        caches, rotary = normal(2, batch, 2 * keys, 2, 64), normal(2, 2 * keys, 32)
        lengths = torch.full((batch,), keys - 1, dtype=torch.int32, device=device)
        given = [query, *caches, new, new, *rotary, lengths]
        step = partial(foveal.flash_attn.flash_attn_with_kvcache, *given)
        replaced = partial(by_pytorch, query, caches[0], caches[1], new, keys)
        yield row(f"flash_attn_with_kvcache, {keys} keys", replaced, step)


def transformers_rows(device: str) -> Iterator[Row]:
    import torch
    from transformers import AutoModel, LlamaConfig

    import foveal.transformers  # noqa: F401

    sizes = {"hidden_size": 384, "intermediate_size": 384, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2}
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    models = [
        AutoModel.from_config(LlamaConfig(vocab_size=9, **sizes, **heads), attn_implementation=name)
        for name in ("sdpa", "foveal")
    ]
    for tokens in 5, 700 if device == "cpu" else 5600:
        mask = (torch.arange(tokens) >= torch.tensor([[0], [tokens // 2]])).to(device, torch.long)
        runs = [partial(torch.no_grad()(m.to(device, dtype).__call__), mask, mask) for m in models]
        name = f"Transformers, padded Llama, {tokens} tokens"
        yield name, Side(runs[0]), Side(runs[1]), lambda x: x[0].flatten()[0].item()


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

    standard = "Attention <q_num_heads = 5, kv_num_heads = 5, is_causal = 1"
    nodes = {
        "MultiHeadAttention": "y = com.microsoft.MultiHeadAttention <num_heads = 5>",
        "Attention": f"y = {standard}>",
        "Attention with scores": f"y, k, v, scores = {standard}, qk_matmul_output_mode = 2>",
    }

    def model_of(node: str) -> Any:
        text = f"""<ir_version: 10, opset_import: ["" : 23, "com.microsoft" : 1]>
            layer (float[b, s, 400] x) => (float[b, s, 400] y) {{ {node} (x, x, x) }}"""
        return onnx.parser.parse_model(text).SerializeToString()

    def side(model: bytes, x: Any, with_foveal: bool) -> Side:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = foveal.num_threads()
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if with_foveal:
            options.register_custom_ops_library(foveal.onnx.library_path(model))
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        return Side(partial(session.run, None, {"x": x}))

    for name, node in nodes.items():
        for tokens in 3, 700:
            x = np.random.default_rng(0).standard_normal((2, tokens, 400), np.float32)
            theirs, ours = (side(model_of(node), x, with_foveal) for with_foveal in (False, True))
            yield f"ONNX Runtime, {name}, {tokens} tokens", theirs, ours, id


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
    groups = {
        "torch": torch_rows,
        "transformers": transformers_rows,
        "jax": jax_rows,
        "onnx": onnx_rows,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(groups))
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
