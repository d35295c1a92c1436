import pytest

from gpukernels.codecs import cuda


@pytest.fixture
def left_to_host(monkeypatch):
    """The indices of the chunks that a GPU's decoder handed to the host."""
    indices, decode = [], cuda.decode_numbered

    def noting(index, *arguments):
        indices.append(index)
        decode(index, *arguments)

    monkeypatch.setattr(cuda, "decode_numbered", noting)
    return indices
