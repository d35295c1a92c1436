import numpy as np

from gpuflow.jobs.pose.depth import Conversion


def test_raw_depth_becomes_height():
    mask = np.array([[True] * 4 + [False]])
    convert = Conversion(0.1, np.float32(600), mask, invalid_value=65535)
    heights = convert(np.uint16([[5700, 6010, 0, 65535, 5700]]))
    np.testing.assert_allclose(heights, [[30, -1, np.nan, np.nan, np.nan]], atol=1e-4)
