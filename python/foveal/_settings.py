"""Settings of the whole process. docs/guide/settings.md describes them."""

from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass

from foveal import _core


@dataclass(frozen=True)
class Settings:
    """Each starts from the variable FOVEAL_ and its name in capitals."""

    tuning: bool
    decomposed_tuning: bool | None
    score_budget: int
    f16_scores: bool
    tuning_log: bool


def settings() -> Settings:
    """The settings in force."""
    return Settings(*_core.settings())


def configure(**changes: bool | int | str | None) -> AbstractContextManager[object]:
    """Changes settings for every thread: for good, or in a `with` statement until it ends.

    A value is one of the field's type, or a text as in its variable, such as "512MiB". If one is
    refused, none changes.
    """
    before = dict(_core.setting_texts())
    with ExitStack() as undo:
        for name, value in changes.items():
            _core.set_setting(name, "auto" if value is None else str(value))
            undo.callback(_core.set_setting, name, before[name])
        return undo.pop_all()
