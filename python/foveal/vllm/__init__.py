"""Foveal as an attention back end of vLLM. docs/guide/vllm.md is its manual.

vLLM calls `register` in each of its processes, whatever back end they use, so this module imports
none of the others.
"""

import logging
from typing import Any

__all__ = ["VERSION", "register"]

#: The series of vLLM that is served. Its interface for back ends changes in each.
VERSION = "0.33"

_CLASSES = {
    "FOVEAL": f"{__name__}.attention.FovealBackend",
    "FOVEAL_MLA": f"{__name__}.mla.FovealMLABackend",
}
#: The CPU platform picks among these itself, whatever the user has chosen.
_CPU_BACK_ENDS = {"CPU_ATTN": "FOVEAL", "CPU_MLA": "FOVEAL_MLA", "AMX_MLA": "FOVEAL_MLA"}
_own_cpu_classes: dict[str, str] = {}


def register() -> None:
    """Adds FOVEAL and FOVEAL_MLA to vLLM's attention back ends. Further calls do nothing."""
    import vllm

    if not vllm.__version__.startswith(f"{VERSION}."):
        # An error would keep vLLM from starting with its own back ends too.
        logging.getLogger(f"vllm.{__name__}").warning(
            "The attention back end FOVEAL is left out: this is vLLM %s, expected %s",
            vllm.__version__,
            VERSION,
        )
        return
    if _own_cpu_classes:
        return
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    for name, path in _CLASSES.items():
        register_backend(name, path)
        # A spawned worker unpickles its configuration before it loads the plugins.
        AttentionBackendEnum[name].__reduce_ex__ = lambda _, name=name: (_member, (name,))
    for name in _CPU_BACK_ENDS:
        _own_cpu_classes[name] = AttentionBackendEnum[name].get_path()
        register_backend(AttentionBackendEnum[name], f"{__name__}.{name}")


def _member(name: str) -> Any:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    register()
    return AttentionBackendEnum[name]


def __getattr__(name: str) -> Any:
    """A back end of the CPU platform: Foveal's if the user has chosen it, and otherwise vLLM's."""
    if name not in _own_cpu_classes:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from vllm.config import get_current_vllm_config_or_none
    from vllm.utils.import_utils import resolve_obj_by_qualname

    config = get_current_vllm_config_or_none()
    is_chosen = config is not None and _is_chosen_for_cpu(config.attention_config)
    path = _CLASSES[_CPU_BACK_ENDS[name]] if is_chosen else _own_cpu_classes[name]
    return resolve_obj_by_qualname(path)


def _is_chosen_for_cpu(attention_config: Any) -> bool:
    """The CPU platform does not say for which kind of layer it asks, so all have to agree."""
    choices = attention_config.backend, *attention_config.backend_per_kind.values()
    answers = {choice is not None and choice.name in _CLASSES for choice in choices}
    if len(answers) > 1:
        raise ValueError(
            "backend_per_kind gives Foveal only some kinds of layers, which vLLM's CPU platform "
            "cannot do: expected --attention-backend FOVEAL, and no other for any kind"
        )
    return answers.pop()
