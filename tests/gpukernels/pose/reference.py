"""Slow, plain float64 answers that share no code with the kernels, and things to draw."""

import numpy as np
from scipy.spatial.transform import Rotation

from gpukernels.pose import HeightCamera, PinholeCamera, Rig


def transform(degrees, translation=(0, 0, 0)):
    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix()
    matrix[:3, 3] = translation
    return matrix


def joint_matrices(rig, pose):
    root = transform(pose[3:6], pose[:3]) @ np.diag([*pose[6:9], 1])
    world = []
    for parent, rest, angles in zip(
        rig.parents, rig.rest_local, pose[9:].reshape(-1, 3), strict=True
    ):
        world.append((root if parent < 0 else world[parent]) @ rest @ transform(angles))
    return np.array(world)


def vertices(rig, pose):
    matrices = (joint_matrices(rig, pose) @ rig.inverse_bind)[rig.joint_index]
    points = np.column_stack([rig.vertices, np.ones(len(rig.vertices))])
    return np.einsum("vk,vkij,vj->vi", rig.joint_weight, matrices, points)[:, :3]


def image(points, faces, camera, cull=False):
    """Tests every face against every pixel, in integers."""
    rows, cols = camera.shape
    x, y, q = np.float64(points).T
    if isinstance(camera, PinholeCamera):
        x, y, z, _ = camera.world_to_camera @ [x, y, q, np.ones_like(x)]
        u, v, q = camera.fx * x / z + camera.cx + 0.5, camera.fy * y / z + camera.cy + 0.5, 1 / z
    else:
        u, v = cols / 2 + x / camera.pixel_size, rows / 2 - y / camera.pixel_size
    u, v = np.rint(256 * u).astype(np.int64), np.rint(256 * v).astype(np.int64)
    sample_v, sample_u = 256 * np.indices(camera.shape) + 128
    nearest = np.zeros(camera.shape)
    for a, b, c in faces:
        area = (u[b] - u[a]) * (v[c] - v[a]) - (v[b] - v[a]) * (u[c] - u[a])
        if area == 0 or (cull and area > 0):
            continue
        if area < 0:
            b, c = c, b
        inside, depth = True, 0
        for start, end, opposite in (a, b, c), (b, c, a), (c, a, b):
            dx, dy = u[end] - u[start], v[end] - v[start]
            edge = dx * (sample_v - v[start]) - dy * (sample_u - u[start])
            inside &= (edge > 0) | ((edge == 0) & (dy < 0 or (dy == 0 and dx > 0)))
            depth += edge / abs(area) * q[opposite]
        nearest = np.where(inside, np.maximum(nearest, depth), nearest)
    if isinstance(camera, PinholeCamera):
        return np.minimum(1 / np.maximum(nearest, 1e-300), camera.background)
    return nearest


def cost(rendered, observed, tau):
    return np.nansum(np.minimum(np.abs(np.float64(rendered) - observed), tau), axis=(-2, -1))


def at_pixels(corners, shape):
    """World points for (u, v, q) `corners`, and the height camera that puts them there."""
    u, v, q = np.moveaxis(np.float64(corners), -1, 0)
    return np.stack([u - shape[1] / 2, shape[0] / 2 - v, q], axis=-1), HeightCamera(shape, 1.0)


def overhead_pinhole(shape, **options):
    """300 mm above the floor, and a little askew."""
    matrix = transform((176, 3, 5), (1, -2, 300))
    centre = shape[1] / 2 - 0.3, shape[0] / 2 + 0.4
    return PinholeCamera(shape, 70, 66, *centre, matrix, **{"background": 310, **options})


def random_rig(seed, n_joints=7, n_vertices=30, n_weights=3):
    """A forest of joints under a soup of faces."""
    rng = np.random.default_rng(seed)

    def transforms():
        return [transform(rng.uniform(-180, 180, 3), rng.normal(size=3)) for _ in range(n_joints)]

    return Rig(
        rng.normal(0, 8, (n_vertices, 3)),
        rng.integers(n_vertices, size=(20, 3)),
        [rng.integers(-1, joint) for joint in range(n_joints)],
        transforms(),
        transforms(),
        rng.integers(n_joints, size=(n_vertices, n_weights)),
        rng.random((n_vertices, n_weights)),
    )


def random_poses(rig, n, seed=0):
    rng = np.random.default_rng(seed)
    poses = rig.rest_pose() + rng.normal(0, 12, (n, rig.pose_length))
    poses[:, 2] /= 5
    poses[:, 5] = rng.uniform(-720, 720, n)
    poses[:, 6:9] = rng.uniform(0.8, 1.2, (n, 3))
    return poses
