"""The arguments of FlashAttention-3's kernel, and of vLLM's fork, as one of Foveal's calls."""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from foveal import Quantized
from foveal._flash_conventions import UNBOUNDED, is_readable
from foveal._operators import Options, attend

FP8 = torch.float8_e4m3fn


def places(tokens: Tensor, offsets: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each token's sequence, and its index in that. Both broadcast to [b, s], or are [total]."""
    index = torch.arange(tokens.shape[-3], dtype=torch.int32, device=tokens.device)
    if offsets is None:
        return torch.arange(len(tokens), device=tokens.device)[:, None], index
    owners = torch.searchsorted(offsets[1:-1].contiguous(), index, right=True)
    return owners, index - offsets[owners]


@dataclass
class Call:
    """The fields have FlashAttention-3's names."""

    q: Tensor
    k: Tensor
    v: Tensor
    descales: tuple[Tensor | None, Tensor | None, Tensor | None] = (None, None, None)
    softmax_scale: Any = None
    causal: Any = False
    window_size: Any = (-1, -1)
    attention_chunk: int = 0
    softcap: Any = 0.0
    qv: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    seqused_q: Tensor | None = None
    seqused_k: Tensor | None = None
    max_seqlen_q: Any = None
    page_table: Tensor | None = None
    leftpad: Tensor | None = None
    s_aux: Tensor | None = None

    def run(self, return_lse: bool, out: Tensor | None = None) -> Any:
        """The result, or that and the log-sum-exp with the heads before the tokens."""
        q, k, v, options, factors = self.translate()
        if out is not None and factors is None:
            options["out"] = out
        options["return_lse"] = bool(return_lse)
        device = "cpu" if self.q.is_cpu else "cuda"
        if torch.is_autocast_enabled(device):  # flash_attn computes in the type that it is given.
            with torch.autocast(device, enabled=False):
                results = attend(q, k, v, options)
        else:
            results = attend(q, k, v, options)
        result, lse = results if return_lse else (results, None)
        if factors is not None:
            result = (result * factors).to(result.dtype)
            result = result if out is None else out.copy_(result)
        return result if lse is None else (result, lse.transpose(-1, -2).contiguous())

    def translate(self) -> tuple[Any, Any, Any, Options, Tensor | None]:
        """Foveal's arguments, and what its result still has to be multiplied by."""
        left, right = map(operator.index, self.window_size)
        sides = (UNBOUNDED if left < 0 else left, UNBOUNDED if right < 0 else right)
        options = {
            "scale": None if self.softmax_scale is None else float(self.softmax_scale),
            "causal": bool(self.causal),
            "window": None if left < 0 and right < 0 else sides,
            "softcap": float(self.softcap) if self.softcap > 0 else None,
            "sinks": self.s_aux,
            "q_offsets": self.cu_seqlens_q,
            "kv_offsets": self.cu_seqlens_k,
            "kv_lengths": self.seqused_k,
            "page_table": self.page_table,
        }
        # It is only a hint, and so not worth waiting for a device.
        if self.cu_seqlens_q is not None and not isinstance(self.max_seqlen_q, Tensor):
            options["max_q"] = self.max_seqlen_q
        if self.seqused_q is not None or self.leftpad is not None or self.attention_chunk > 0:
            options |= self._ranges()
        if FP8 not in (self.q.dtype, self.k.dtype, self.v.dtype):  # Descales count only with fp8.
            if self.qv is None:
                return self.q, self.k, self.v, options, None
            k, v, options["page_table"] = self._with_values()
            return torch.cat([self.qv, self.q], -1), k, v, options, None
        if self.qv is not None:
            raise NotImplementedError("qv is given with fp8, which FlashAttention-3 lacks too")
        scaled_q, scaled_k, scaled_v, factors = self._with_descales()
        return scaled_q, scaled_k, scaled_v, options, factors

    def _ranges(self) -> Options:
        owners, index = places(self.q, self.cu_seqlens_q)
        batch = len(self.q) if self.cu_seqlens_q is None else len(self.cu_seqlens_q) - 1

        def counts(used: Tensor | None, offsets: Tensor | None, x: Tensor) -> Tensor:
            if used is not None:
                return used
            return index.new_full((batch,), x.shape[1]) if offsets is None else offsets.diff()

        queries = counts(self.seqused_q, self.cu_seqlens_q, self.q)
        starts = counts(self.seqused_k, self.cu_seqlens_k, self.k) - queries
        positions = starts[owners] + index
        low = torch.zeros_like(positions) + (0 if self.leftpad is None else self.leftpad[owners])
        high = torch.full_like(positions, UNBOUNDED)
        if self.attention_chunk > 0:  # Chunks count from the end of the left padding.
            first = positions - (positions - low) % self.attention_chunk
            low, high = first.maximum(low), first + self.attention_chunk
        high = high.where(index < queries[owners], 0)
        return {"q_start": starts, "key_ranges": torch.stack([low, high], -1)}

    def _with_values(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """`qv` times the values is added to the scores, so the values become part of the keys. In
        an MLA cache they lie just before those, and nothing is copied."""
        k, v = self.k, self.v
        if not (torch.compiler.is_compiling() or k.requires_grad or v.requires_grad):
            follows = k.data_ptr() == v.data_ptr() + v.shape[-1] * v.element_size()
            is_one = k.untyped_storage().data_ptr() == v.untyped_storage().data_ptr()
            if is_one and follows and k.stride() == v.stride() and k.stride(-1) == 1:
                both = v.as_strided((*k.shape[:-1], v.shape[-1] + k.shape[-1]), v.stride())
                return both, v, self.page_table
        k, v, table = self._in_use()
        return torch.cat([v, k], -1), v, table

    def _in_use(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """The keys, values and page table, without what the call is known not to read."""
        k, v, table, lengths = self.k, self.v, self.page_table, self.seqused_k
        if k.ndim != 4 or k.shape[:2] != v.shape[:2] or k.numel() == 0:
            return k, v, table
        if lengths is not None and lengths.numel() > 0 and is_readable(lengths):
            longest = max(int(lengths.max()), 1)
            if table is not None:
                table = table[..., : -(-longest // k.shape[1])]
            k, v = k[:, :longest], v[:, :longest]
        if table is None or table.numel() >= len(k):
            return k, v, table
        pages = table.clamp(0, len(k) - 1)
        gathered = torch.arange(table.numel(), dtype=torch.int32, device=k.device).view(table.shape)
        k, v = (x.index_select(0, pages.flatten()) for x in (k, v))
        return k, v, gathered.where(pages == table, table)  # A bad page stays out of range.

    def _with_descales(self) -> tuple[Any, Any, Any, Tensor | None]:
        """Each is [b, hkv]. Keys that are packed or paged have no axis for the sequence, so unless
        all sequences share a descale, it goes to the queries or to the result."""
        kv_heads = self.k.shape[-2]
        group = self.q.shape[-2] // max(kv_heads, 1)
        batch = len(self.q) if self.cu_seqlens_q is None else len(self.cu_seqlens_q) - 1
        operands = self.q, self.k, self.v
        of_q, of_k, of_v = (
            given if x.dtype == FP8 else None
            for x, given in zip(operands, self.descales, strict=True)
        )
        for name, given in ("q", of_q), ("k", of_k), ("v", of_v):
            if given is not None and given.shape != (batch, kv_heads):
                shape = list(given.shape)
                raise ValueError(f"{name}_descale has shape {shape}, expected {[batch, kv_heads]}")

        def is_shared(descale: Tensor) -> bool:
            return len(descale) == 1 or (len(descale) > 1 and descale.stride(0) == 0)

        def of_cache(descale: Tensor | None) -> Tensor | None:
            if descale is None or not is_shared(descale):
                return descale if descale is None else descale[:, None, :, None]
            return descale[0, 0] if descale.stride(1) == 0 else descale[0, :, None]

        def of_queries(descale: Tensor) -> Tensor:
            if is_shared(descale) and descale.stride(1) == 0:
                return descale[0, 0]
            rows = (
                descale[0] if is_shared(descale) else descale[places(self.q, self.cu_seqlens_q)[0]]
            )
            return rows.repeat_interleave(group, -1)[..., None]

        factors = None
        if self.cu_seqlens_k is not None or self.page_table is not None:
            if of_k is not None and not is_shared(of_k):
                if self.q.dtype != FP8:
                    raise NotImplementedError("k_descale differs between sequences, expected fp8 q")
                of_q, of_k = of_k if of_q is None else of_q * of_k, None
            if of_v is not None and not is_shared(of_v):
                factors, of_v = of_queries(of_v), None
        scales = None if of_q is None else of_queries(of_q), of_cache(of_k), of_cache(of_v)
        q, k, v = (
            Quantized(x, "fp8", own) if x.dtype == FP8 else x
            for x, own in zip(operands, scales, strict=True)
        )
        return q, k, v, factors
