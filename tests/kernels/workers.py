"""For tests that do not yet call `emulate` or `launches_of` themselves."""

from tests.gpusim import emulate


def call_in(kind, function, *args):
    with emulate(sample=0 if kind == "compiler" else None):
        return function(*args)
