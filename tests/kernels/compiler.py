"""For tests that do not yet call `launches_of` themselves."""

from types import SimpleNamespace

from tests.gpusim import H100_PROCESSORS, emulate


def binaries(run, architecture):
    with emulate(f"sm_{architecture}", H100_PROCESSORS, sample=0) as launches:
        run()
    return [
        SimpleNamespace(name=b.name, grid=grid, spilled=b.spilled, ptx=b.ptx) for b, grid, _ in dict.fromkeys(launches)
    ]
