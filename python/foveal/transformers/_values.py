"""Whether a tensor's values can decide what the adapter does."""

from torch import Tensor
from transformers.utils.import_utils import is_tracing


def is_unknown(x: Tensor) -> bool:
    """They cannot while a model is traced, or runs on the meta device to count its work."""
    return bool(is_tracing(x) or x.is_meta)
