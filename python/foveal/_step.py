"""The schedule that the layers of a model step share."""

import itertools
import weakref

from foveal import _core

_NUMBERS = itertools.count()
#: A compiled graph can hold a number, but not a step.
STEPS: "weakref.WeakValueDictionary[int, Step]" = weakref.WeakValueDictionary()


class Step(_core.Step):
    """Lets the layers of one model step share their schedule, as `step=`."""

    def __init__(self) -> None:
        super().__init__()
        self._number = next(_NUMBERS)
        #: The batch that an operator has made room for.
        self._room = 0
        STEPS[self._number] = self
