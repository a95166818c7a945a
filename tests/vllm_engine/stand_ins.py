"""A vLLM plugin with the compiled operators that its CPU platform needs and its CUDA wheel lacks.

None of them is attention.
"""

import functools

import torch


def fill_slots(starts, positions, page_table, slots, page):
    sequences = torch.arange(len(starts) - 1).repeat_interleave(starts.diff())
    positions = positions[: len(sequences)]
    slots.fill_(-1)
    slots[: len(sequences)] = page_table[sequences, positions // page] * page + positions % page


def accept_drafts(accepted, ends, drafts, targets, bonuses, is_greedy, most):
    for row, (start, end) in enumerate(zip([0, *ends.tolist()], ends.tolist(), strict=False)):
        matches = int((drafts[start:end] == targets[start:end]).cumprod(0).sum())
        tokens = torch.cat([targets[start:end], bonuses[row].view(1)])[: matches + 1]
        accepted[row, : len(tokens)] = tokens


@functools.cache
def register():
    operators = torch.ops._C
    operators.init_cpu_memory_env = lambda nodes: None
    operators.greedy_argmax = lambda logits: logits.argmax(-1)
    operators.compute_slot_mapping_kernel_impl = fill_slots
    operators.rejection_greedy_sample_kernel_impl = accept_drafts
