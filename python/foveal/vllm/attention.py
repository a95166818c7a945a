"""FOVEAL: decoder, encoder and cross attention. Prompts and decoding steps share one call."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionType

from foveal.vllm import cache
from foveal.vllm.batch import Batch, BatchBuilder

_MAX_HEAD_SIZE = 1024


class FovealImpl(AttentionImpl):  # type: ignore[misc]
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> None:
        if others:
            raise NotImplementedError(f"FOVEAL does not serve layers with {', '.join(others)}")
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.num_kv_heads = num_kv_heads or num_heads
        self.kv_cache_dtype = kv_cache_dtype
        self.attn_type = attn_type
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.sinks = sinks
        self._has_cache = attn_type not in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
        self._is_fp8 = cache.is_fp8(kv_cache_dtype)
        self._options: dict[str, Any] = {"scale": self.scale}
        if alibi_slopes is not None:
            self._options["alibi"] = torch.as_tensor(alibi_slopes, dtype=torch.float32)
        if sliding_window is not None:
            self._options["window"] = sliding_window
        if logits_soft_cap:
            self._options["softcap"] = logits_soft_cap

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Batch | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("FOVEAL does not fuse the quantization of its output")
        batch = attn_metadata
        if batch is None:  # vLLM is measuring the model's memory.
            return output.zero_()
        if self._has_cache:
            key, value = self._pages(layer, kv_cache)
            where = batch.pages()
        else:
            where = {"q_offsets": batch.query_start_loc, "kv_offsets": batch.query_start_loc}
        batch.attend(
            layer, query, key, value, out=output, sinks=self.sinks, **where, **self._options
        )
        return output

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self._has_cache and kv_cache.numel() > 0:
            k_pages, v_pages = self._pages(layer, kv_cache)
            cache.write(k_pages, v_pages, key, value, slot_mapping)

    def _pages(self, layer: Any, kv_cache: Tensor) -> tuple[Any, Any]:
        """vLLM's axes are [pages, heads, page, K then V], in any order of strides."""
        k, v = kv_cache.transpose(1, 2).tensor_split((self.head_size,), -1)
        if self._is_fp8:
            return cache.as_fp8(k, layer._k_scale), cache.as_fp8(v, layer._v_scale)
        return k, v


class FovealBackend(AttentionBackend):  # type: ignore[misc]
    supported_dtypes: ClassVar[list[Any]] = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar[list[str]] = cache.CACHE_DTYPES
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "FOVEAL"

    @staticmethod
    def get_impl_cls() -> type:
        return FovealImpl

    @staticmethod
    def get_builder_cls() -> type:
        return BatchBuilder

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= _MAX_HEAD_SIZE

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_combination(
        cls,
        head_size: int,
        dtype: Any,
        kv_cache_dtype: Any,
        block_size: Any,
        use_mla: bool,
        *_: Any,
    ) -> str | None:
        if use_mla == cls.is_mla():
            return None
        return f"this model's back end is {'FOVEAL_MLA' if use_mla else 'FOVEAL'}"
