"""What the layers of one model step share: vLLM's metadata, in Foveal's terms."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm import envs
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder
from vllm.v1.attention.backends.utils import fill_mm_prefix_query_ranges

import foveal
from foveal._torch_library import with_threads


@dataclass
class Batch:
    """The fields have vLLM's names, since its layers and models read and write some of them."""

    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    num_actual_tokens: int
    max_query_len: int
    causal: bool | Tensor
    step: foveal.Step
    #: [tokens, 2]: the first and last position of the image that a query is in, or -1.
    mm_prefix_query_range_tensor: Tensor | None = None
    _first_layer: Any = None
    _key_ranges: dict[tuple[int | None, bool], Tensor] = field(default_factory=dict)

    def attend(self, layer: Any, q: Tensor, k: Any, v: Any, **options: Any) -> Any:
        """Attention for the batch's packed queries. `options` say where the keys are."""
        self._begin(layer)
        options["max_q"] = self.max_query_len
        options["batch_invariant"] = envs.VLLM_BATCH_INVARIANT
        if isinstance(self.causal, bool) and self.mm_prefix_query_range_tensor is None:
            options["causal"] = self.causal
        else:
            kind = (
                options.pop("window", None),
                getattr(layer, "mm_prefix_clamp_sliding_window", False),
            )
            if kind not in self._key_ranges:
                self._key_ranges[kind] = self._visible_keys(len(q), *kind)
            options["key_ranges"] = self._key_ranges[kind]
        return foveal.attention(q, k, v, step=self.step, **with_threads(options, q))

    def pages(self) -> dict[str, Tensor]:
        return {
            "q_offsets": self.query_start_loc,
            "kv_lengths": self.seq_lens,
            "page_table": self.block_table,
        }

    def _begin(self, layer: Any) -> None:
        """The first layer redoes what the others share. vLLM may run the model again with the same
        metadata, as when it captures a graph, which must then hold that work."""
        if self._first_layer is None or self._first_layer is layer:
            self._first_layer = layer
            self.step.reset()
            self._key_ranges.clear()

    def _visible_keys(self, tokens: int, window: int | None, clamps_images: bool) -> Tensor:
        """[tokens, 2], where causality differs between sequences or images see themselves whole."""
        ends = self.query_start_loc[1:]
        rows = torch.arange(tokens, dtype=torch.int32, device=ends.device)
        sequence = torch.searchsorted(ends, rows, right=True).clamp_(max=len(ends) - 1)
        position = rows + (self.seq_lens - ends)[sequence]
        reach = window or 1 << 30
        causal = self.causal
        ahead = 1 if causal is True else reach
        if isinstance(causal, Tensor):
            ahead = torch.where(causal[sequence].bool(), 1, reach)
        ranges = torch.stack([position - reach + 1, position + ahead], 1).int()
        if (images := self.mm_prefix_query_range_tensor) is not None:
            (lo, hi), (first, last) = ranges[: len(images)].unbind(1), images.unbind(1)
            if not clamps_images:
                lo.copy_(torch.where(first < 0, lo, lo.minimum(first)))
            hi.copy_(hi.maximum(last + 1))
        return ranges


class BatchBuilder(AttentionMetadataBuilder):  # type: ignore[misc]
    """Passes on vLLM's own device arrays, so a graph is replayed with their new contents."""

    batch_class = Batch
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any):
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        # vLLM's CPU platform does not ask a back end what it supports.
        if vllm_config.model_config.rswa_window is not None:
            raise NotImplementedError("FOVEAL has no reference sliding window (R-SWA)")
        self._step = foveal.Step()

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> Any:
        # The spans of images are new arrays in each step, and come only with prompts.
        has_images = vllm_config.model_config.is_mm_prefix_lm
        return AttentionCGSupport.UNIFORM_BATCH if has_images else AttentionCGSupport.ALWAYS

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Batch:
        common = common_attn_metadata
        return self.batch_class(
            query_start_loc=common.query_start_loc,
            seq_lens=common.seq_lens,
            block_table=common.block_table_tensor,
            slot_mapping=common.slot_mapping,
            num_actual_tokens=common.num_actual_tokens,
            max_query_len=common.max_query_len,
            causal=common.causal,
            step=self._step,
            mm_prefix_query_range_tensor=self._image_spans(common),
        )

    def update_draft_decode_metadata(self, metadata: Batch) -> None:
        """The arrays have been updated in place."""

    def _image_spans(self, common: Any) -> Tensor | None:
        if not common.mm_req_doc_ranges:
            return None
        spans = np.empty((common.num_actual_tokens, 2), np.int32)
        rows = fill_mm_prefix_query_ranges(
            spans,
            common.mm_req_doc_ranges,
            common.query_start_loc_cpu,
            common.seq_lens_cpu_upper_bound,
        )
        return (
            async_tensor_h2d(spans[:rows], dtype=torch.int32, device=self.device) if rows else None
        )
