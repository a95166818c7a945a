"""The module from which many programs import flash_attn's functions."""

from foveal.flash_attn import *  # noqa: F403
