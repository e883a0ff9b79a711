import inspect

import cotile
import cotile.aio
from tests import surface


def test_all_that_was_promised_is_still_there():
    assert not surface.recorded() - surface.current(), "this would break programs written against a release"


def test_all_that_is_public_is_recorded():
    assert not surface.current() - surface.recorded(), "if it is meant to stay, run `python -m tests.surface`"


def test_all_is_exactly_the_public_names():
    for module in (cotile, cotile.aio):
        public = {name for name, value in vars(module).items() if name[0] != "_" and not inspect.ismodule(value)}
        assert public <= set(module.__all__)
        assert all(hasattr(module, name) for name in module.__all__)
