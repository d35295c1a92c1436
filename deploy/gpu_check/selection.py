"""A pytest plugin that chooses the tests for a real card, on a host that may lack packages.

Only gpu-check loads it, so everywhere else a missing package stays an error.
"""

from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

import pytest

# The main job's path. Tests with these in their names go before the others, in this order.
FIRST = ("/codecs/", "histogram", "/runtime/")


def missing_package(error: BaseException | None) -> str | None:
    """The package that is not installed, if that is the cause of `error`."""
    while error and not isinstance(error, ModuleNotFoundError):
        error = error.__cause__
    if not (error and error.name):
        return None
    package = error.name.partition(".")[0]
    # A test that imports the emulator lacks a marker, not a package.
    return None if package == "gpu_emulator" or find_spec(package) else package


@contextmanager
def skipping_if_a_package_is_missing() -> Iterator[None]:
    """Turn that one kind of error into a skip."""
    try:
        yield
    except Exception as error:
        if package := missing_package(error):
            pytest.skip(f"needs {package}")
        raise


class SkippableModule(pytest.Module):
    """A test file that is skipped if it imports a missing package."""

    def collect(self) -> Iterable[pytest.Item | pytest.Collector]:
        """Import the file and list its tests."""
        with skipping_if_a_package_is_missing():
            return super().collect()


def pytest_configure(config: pytest.Config) -> None:
    """No docstring's example needs a card, and looking for them takes time."""
    config.option.doctestmodules = False


def pytest_pycollect_makemodule(module_path: Path, parent: pytest.Collector) -> pytest.Module:
    """Skip a file that cannot be imported here."""
    return SkippableModule.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call() -> Generator[None, None, None]:
    """Skip a test that meets a missing package, itself or in a fixture."""
    with skipping_if_a_package_is_missing():
        return (yield)


pytest_runtest_setup = pytest_runtest_call


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Keep the tests that need a card, with one of each kernel package first."""
    config.hook.pytest_deselected(items=[item for item in items if not _needs_a_card(item)])
    n_processes = getattr(config, "workerinput", {}).get("workercount", 1)
    items[:] = _each_package_first(sorted(filter(_needs_a_card, items), key=_rank), n_processes)


def _each_package_first(items: list[pytest.Item], n_processes: int) -> list[pytest.Item]:
    """Start the stretch that xdist gives each process with its share of the packages' first tests.

    A run that is cut short has then tried every package.
    """
    firsts: dict[Path, pytest.Item] = {}
    for item in items:
        if item.path.parent.parent.name == "gpukernels":
            firsts.setdefault(item.path.parent, item)
    leaders = list(firsts.values())
    others = (item for item in items if item not in leaders)
    ordered: list[pytest.Item] = []
    for process in range(n_processes):
        own, length = leaders[process::n_processes], (len(items) + process) // n_processes
        ordered += [*own, *islice(others, max(0, length - len(own)))]
    return ordered


def _needs_a_card(item: pytest.Item) -> bool:
    markers = {marker.name for marker in item.iter_markers()}
    only_compiles = "nvrtc" in getattr(item, "fixturenames", ())
    return "cuda" in markers and "emulator" not in markers and not only_compiles


def _rank(item: pytest.Item) -> int:
    return next((rank for rank, part in enumerate(FIRST) if part in item.nodeid), len(FIRST))
