"""What holds in every family."""

import numpy as np
import pytest

from gpukernels import histogram, pose, regions, sift

CAMERA = pose.HeightCamera((16, 16), 8.0)
IMAGE = np.ones(CAMERA.shape, np.uint8)


@pytest.mark.parametrize(
    "call",
    [
        lambda image: histogram.Pedestal(16, 16).add(image),
        lambda image: pose.likelihood(IMAGE, image, CAMERA),
        lambda image: pose.likelihood(IMAGE, IMAGE, CAMERA, mask=image),
        lambda image: pose.track(pose.make_rodent(), image[None], CAMERA),
        lambda image: regions.Guide(image),
        lambda image: regions.find_shifts(IMAGE, image, []),
        lambda image: sift.SiftPlan(image.shape, image.dtype).keypoints(image),
        lambda image: sift.Aligner().register(IMAGE, image),
        lambda image: sift.polish(IMAGE, image, np.eye(3)),
        lambda image: sift.warp(image, np.eye(3)),
    ],
)
def test_the_mask_of_a_masked_array_is_never_ignored(call):
    with pytest.raises(TypeError, match="mask would be ignored"):
        call(np.ma.array(IMAGE, mask=np.eye(16)))
