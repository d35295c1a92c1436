import pytest


@pytest.fixture
def cupy():
    """The stand-in, or the real CuPy on a GPU."""
    import cupy

    return cupy


@pytest.fixture
def caught():
    """`with caught(text)` expects the emulator to object."""
    from gpu_emulator.machine import EmulatorError

    return lambda text: pytest.raises(EmulatorError, match=text)


@pytest.fixture(params=["ascending", "descending"])
def order(request, monkeypatch):
    monkeypatch.setenv("GPU_EMULATOR_ORDER", request.param)
    return request.param
