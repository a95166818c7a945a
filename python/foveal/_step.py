"""The schedule that the layers of a model step share."""

import itertools
import weakref
from typing import Any

from foveal import _core

_NUMBERS = itertools.count()
#: By name. A compiled graph holds that as a constant, so it never runs on another step's memory.
STEPS: "weakref.WeakValueDictionary[str, Step]" = weakref.WeakValueDictionary()


class Step(_core.Step):
    """Lets the layers of one model step share their schedule, as `step=`."""

    def __init__(self) -> None:
        super().__init__()
        self._name = str(next(_NUMBERS))
        #: The batch that an operator has made room for.
        self._room = 0
        STEPS[self._name] = self

    def hold(self, mask: Any, /) -> None:
        """Lets the layers share the pass over a dense `mask` or `bias`, until `reset`.

        Writes through PyTorch are noticed. An array whose writes it does not count is not held.
        """
        super().hold(mask)
        self._room = 0
