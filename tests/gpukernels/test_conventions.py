"""What holds in every family."""

import ast
import re
from pathlib import Path

import numpy as np
import pytest

from gpukernels import histogram, pose, regions, sift

CAMERA = pose.HeightCamera((16, 16), 8.0)
IMAGE = np.ones(CAMERA.shape, np.uint8)

ROOT = Path(__file__).parents[2]
# By any name that CuPy goes under here: cupy, self._cupy, load_cupy(), cp, or xp for either module.
CUPYS_UPLOAD = re.compile(r"(cupy|cupy\(\)|\b[cx]p)\.(asarray|asanyarray|array)\b")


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


def uploads_by_cupy(source):
    if not CUPYS_UPLOAD.search(source):  # Parsing every file would take seconds.
        return []
    attributes = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute))
    return [
        node.lineno
        for node in attributes
        if node.attr.endswith("array") and CUPYS_UPLOAD.search(ast.unparse(node))
    ]


def test_the_search_for_cupys_uploads_finds_code_only():
    source = """'cupy.asarray(a)'
map(cupy.asarray, tables)
load_cupy().array(a)
self._cupy.asarray(a)
cupy.ascontiguousarray(np.asarray(a))
"""
    assert sorted(uploads_by_cupy(source)) == [2, 3, 4]


def test_every_upload_goes_through_to_device():
    """CuPy's own keeps Fortran order, and pins host memory that no plan counts."""
    paths = [*(ROOT / "gpukernels").rglob("*.py"), *(ROOT / "workflows/gpuflow").rglob("*.py")]
    assert len(paths) > 100
    found = [
        f"{path.relative_to(ROOT)}:{line}"
        for path in paths
        for line in uploads_by_cupy(path.read_text(encoding="utf-8"))
    ]
    assert found == []
