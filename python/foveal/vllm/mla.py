"""FOVEAL_MLA: multi-head latent attention, as in DeepSeek V2 and V3.

Queries that have keys in the cache attend to the latent vectors there, which are keys and values
at once. New prompts attend to their own keys and values, expanded for each head, which takes a
third of the products.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.v1.attention.backend import MLAAttentionImpl

from foveal.vllm import cache
from foveal.vllm.attention import FovealBackend
from foveal.vllm.batch import Batch, BatchBuilder


@dataclass
class LatentBatch(Batch):
    """To vLLM's layer, "decodes" come first and are latent, and "prefills" are expanded."""

    num_decodes: int = 0
    num_decode_tokens: int = 0
    num_prefills: int = 0
    #: Where each expanded prompt starts among them.
    prompt_offsets: Tensor | None = None
    # The layer only asks whether these are None.
    decode: bool = True
    prefill: None = None


class LatentBatchBuilder(BatchBuilder):
    batch_class = LatentBatch

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # vLLM then puts new prompts last.
        self._init_reorder_batch_threshold(1, supports_spec_as_decode=True)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Batch:
        common = common_attn_metadata
        batch = self.build_for_cudagraph_capture(common)
        # A batch of a few tokens each may be on its way into a graph.
        if envs.VLLM_BATCH_INVARIANT or common.max_query_len <= self.reorder_batch_threshold:
            return batch
        if common.seq_lens_cpu_upper_bound is None or common.causal is not True:
            return batch
        starts = common.query_start_loc_cpu
        has_cached_keys = common.seq_lens_cpu_upper_bound > starts.diff()
        first = int(has_cached_keys.nonzero()[-1]) + 1 if has_cached_keys.any() else 0
        if starts[first] < starts[-1]:
            batch.num_decodes, batch.num_prefills = first, common.num_reqs - first
            batch.num_decode_tokens = int(starts[first])
            batch.prompt_offsets = common.query_start_loc[first:] - batch.num_decode_tokens
        return batch

    def build_for_cudagraph_capture(self, common_attn_metadata: Any) -> LatentBatch:
        """Every query is latent, which holds for whatever batch the graph is replayed with."""
        batch = super().build(0, common_attn_metadata)
        assert isinstance(batch, LatentBatch)
        batch.num_decodes = common_attn_metadata.num_reqs
        batch.num_decode_tokens = batch.num_actual_tokens
        return batch


class FovealMLAImpl(MLAAttentionImpl):  # type: ignore[misc]
    supports_pcp = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        q_lora_rank: int | None,
        kv_lora_rank: int,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        qk_head_dim: int,
        v_head_dim: int,
        kv_b_proj: Any,
        indexer: object | None = None,
        **others: Any,
    ) -> None:
        others |= {"alibi_slopes": alibi_slopes, "softcap": logits_soft_cap, "indexer": indexer}
        if given := [name for name, value in others.items() if value is not None]:
            raise NotImplementedError(f"FOVEAL_MLA does not serve layers with {', '.join(given)}")
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.num_kv_heads = num_kv_heads
        self.kv_cache_dtype = kv_cache_dtype
        self.kv_lora_rank = kv_lora_rank
        self.qk_nope_head_dim = qk_nope_head_dim
        self.v_head_dim = v_head_dim
        self.kv_b_proj = kv_b_proj
        self._is_fp8 = cache.is_fp8(kv_cache_dtype)
        self._options = {"scale": self.scale, "window": sliding_window}

    def forward_mqa(
        self, q: Any, kv_c_and_k_pe_cache: Tensor, attn_metadata: LatentBatch, layer: Any
    ) -> tuple[Tensor, None]:
        batch, count = attn_metadata, attn_metadata.num_decodes
        latent = kv_c_and_k_pe_cache.unsqueeze(2)
        out = batch.attend(
            self,
            torch.cat(q, -1) if isinstance(q, tuple) else q,
            self._stored(latent, layer._k_scale),
            self._stored(latent[..., : self.kv_lora_rank], layer._k_scale),
            q_offsets=batch.query_start_loc[: count + 1],
            kv_lengths=batch.seq_lens[:count],
            page_table=batch.block_table[:count],
            **self._options,
        )
        return out, None

    def forward_mha(
        self,
        q: Tensor,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: LatentBatch,
        k_scale: Tensor,
        output: Tensor,
        output_scale: Tensor | None = None,
    ) -> None:
        if output_scale is not None:
            raise NotImplementedError("FOVEAL_MLA does not fuse the quantization of its output")
        heads = len(q), self.num_heads, -1
        expanded = self.kv_b_proj(kv_c_normed)[0].view(heads)
        k_nope, v = expanded.split((self.qk_nope_head_dim, self.v_head_dim), -1)
        k = torch.cat([k_nope, k_pe.expand(heads)], -1)
        offsets = attn_metadata.prompt_offsets
        attn_metadata.attend(
            self,
            q,
            k,
            v,
            q_offsets=offsets,
            kv_offsets=offsets,
            out=output.view(heads),
            **self._options,
        )

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        if kv_cache.numel() > 0:
            latent = torch.cat([kv_c_normed.unsqueeze(1), k_pe], -1)
            pages = self._stored(kv_cache.unsqueeze(2), k_scale)
            cache.write(pages, None, latent, None, slot_mapping.flatten())

    def _stored(self, pages: Tensor, scale: Tensor) -> Any:
        return cache.as_fp8(pages, scale) if self._is_fp8 else pages


class FovealMLABackend(FovealBackend):
    @staticmethod
    def get_name() -> str:
        return "FOVEAL_MLA"

    @staticmethod
    def get_impl_cls() -> type:
        return FovealMLAImpl

    @staticmethod
    def get_builder_cls() -> type:
        return LatentBatchBuilder

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return False

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return False
