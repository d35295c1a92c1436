"""NPY OUT BINS: count tiles with a Numba loop, on LiberTEM's executor for one machine."""

import sys

import numpy as np
from counting import count_plainly
from libertem.api import Context
from libertem.executor.pipelined import PipelinedExecutor
from libertem.udf import UDF


class Histogram(UDF):
    """Each pixel's histogram, from frames in the file's own dtype."""

    def get_preferred_input_dtype(self):
        """No conversion."""
        return self.USE_NATIVE_DTYPE

    def get_result_buffers(self):
        """Bins for each pixel."""
        return {"counts": self.buffer("sig", extra_shape=(self.params.n_bins,), dtype="uint32")}

    def process_tile(self, tile):
        """Count."""
        count_plainly(tile, self.results.counts)

    def merge(self, dest, src):
        """Add."""
        dest.counts[:] += src.counts


if __name__ == "__main__":
    stack, out, n_bins = sys.argv[1:]
    spec = PipelinedExecutor.make_spec(cpus=range(2), cudas=[])
    with Context(executor=PipelinedExecutor(spec=spec)) as context:
        result = context.run_udf(context.load("npy", path=stack), Histogram(n_bins=int(n_bins)))
        np.save(out, result["counts"].data)
