import pytest


@pytest.fixture
def held(monkeypatch):
    """The emulated GPU's bytes in use: at the start, and after each allocation."""
    from gpu_emulator import memory

    sizes, allocate = [memory.bytes_used[0]], memory.Allocation.__init__

    def watched(*arguments):
        allocate(*arguments)
        sizes.append(memory.bytes_used[0])

    monkeypatch.setattr(memory.Allocation, "__init__", watched)
    return sizes
