"""The tests of the benchmarks' own code. They time nothing, and run with `make test`."""

from tests.conftest import _seed  # noqa: F401
