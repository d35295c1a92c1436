"""The scene that the pose benchmarks share, and Mesa's llvmpipe as a peer."""

import argparse
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuflow.jobs.pose.rigs import load_rig
from gpukernels.pose import HeightCamera, Rig, forward_kinematics, make_rodent, render, skin

CAMERA = HeightCamera((64, 64), pixel_size=2.0)
TAU = 10.0
_LENGTH_MM = 90.0
_HIGHEST_MM = 128.0
_UNIFORM_ROWS = 4096  # the 64 KiB that a uniform block may have

_VERTEX_SHADER = """#version 330
layout(std140) uniform Matrices {{ vec4 rows[{n_rows}]; }};
in vec3 position;
in ivec4 joints;
in vec4 weights;
void main() {{
    vec4 rest = vec4(position, 1);
    vec3 posed = vec3(0);
    for (int k = 0; k < 4; ++k) {{
        int at = 3 * (gl_InstanceID * {n_joints} + joints[k]);
        posed += weights[k] * (rest * mat3x4(rows[at], rows[at + 1], rows[at + 2]));
    }}
    vec2 tile = vec2(gl_InstanceID % {side}, gl_InstanceID / {side});
    vec2 within = 0.5 + vec2(posed.x, -posed.y) / {width};
    gl_Position = vec4((tile + within) * 2 / {side} - 1, posed.z / {highest}, 1);
}}
"""


class Scene(NamedTuple):
    """A rig, candidates that all face different ways, and a frame to score them against."""

    rig: Rig
    scale: float
    poses: NDArray[np.float32]
    frame: NDArray[np.float32]


def add_rig_option(parser: argparse.ArgumentParser) -> None:
    """``--rig``."""
    parser.add_argument("--rig", type=Path, metavar="FILE", help="default: the built-in rodent")


def make_scene(rig_file: Path | None, n_poses: int) -> Scene:
    """The rig is scaled to 90 mm, and stays inside the image."""
    rig = make_rodent() if rig_file is None else load_rig(rig_file)
    scale = _LENGTH_MM / float(np.ptp(skin(rig, rig.rest_pose(), device="cpu"), axis=0).max())
    reach = np.zeros(rig.pose_length, np.float32)
    reach[[0, 1, 2, 5]] = 8, 8, 2, 180
    reach[9:].reshape(-1, 3)[1:5] = 0, 20, 12
    poses = np.random.default_rng(0).random((n_poses, rig.pose_length), np.float32)
    poses *= 2 * reach
    poses += rig.rest_pose(scale) - reach
    return Scene(rig, scale, poses, render(rig, rig.rest_pose(scale), CAMERA, device="cpu"))


def costs_agree(ours: NDArray[np.float64], theirs: NDArray[np.float64]) -> bool:
    """Rasterisers round differently, so a few poses have an edge pixel flipped."""
    difference = np.abs(theirs / ours - 1)
    return bool(np.quantile(difference, 0.95) < 1e-4 and difference.max() < 0.02)


class Llvmpipe:
    """Scores poses with OpenGL on one thread: instanced, skinned in the shader, depth only.

    It draws `side` x `side` poses at a time into one atlas, and gets its joint matrices for free.
    """

    def __init__(self, context: Any, scene: Scene, side: int) -> None:
        rig, self._context, self._frame = scene.rig, context, scene.frame
        if rig.joint_index.shape[1] != 4:
            raise SystemExit("The OpenGL peer needs a rig with four weights a vertex.")
        self._side = side = min(side, int((_UNIFORM_ROWS / 3 / rig.n_joints) ** 0.5))
        self._matrices = forward_kinematics(rig, scene.poses, device="cpu").skinning
        n_rows, width = 3 * rig.n_joints * side**2, CAMERA.shape[1] * CAMERA.pixel_size
        shader = _VERTEX_SHADER.format(
            n_rows=n_rows, n_joints=rig.n_joints, side=side, width=width, highest=_HIGHEST_MM
        )
        program = context.program(shader, "#version 330\nvoid main() {}")
        attributes = [
            (context.buffer(np.float32(rig.vertices)), "3f", "position"),
            (context.buffer(np.int32(rig.joint_index)), "4i", "joints"),
            (context.buffer(np.float32(rig.joint_weight)), "4f", "weights"),
        ]
        self._mesh = context.vertex_array(program, attributes, context.buffer(rig.faces.copy()))
        self._uniforms = context.buffer(reserve=16 * n_rows)
        size = side * CAMERA.shape[1], side * CAMERA.shape[0]
        self._target = context.framebuffer(depth_attachment=context.depth_texture(size))
        self._atlas = np.empty((side, CAMERA.shape[0], side, CAMERA.shape[1]), np.float32)
        self.cost = np.empty(len(scene.poses))

    def score(self, cull: bool = False) -> None:
        """Fill `cost`."""
        context, atlas = self._context, self._atlas
        self._target.use()
        self._uniforms.bind_to_uniform_block(0)
        context.enable_only(context.DEPTH_TEST | context.CULL_FACE * cull)
        context.depth_func, context.front_face = ">", "cw"
        for first in range(0, len(self.cost), self._side**2):
            matrices = self._matrices[first : first + self._side**2]
            self._uniforms.write(matrices)
            self._target.clear(depth=0.5)
            self._mesh.render(instances=len(matrices))
            self._target.read_into(atlas, components=1, attachment=-1, dtype="f4")
            atlas *= 2 * _HIGHEST_MM
            atlas -= self._frame[:, None] + _HIGHEST_MM
            np.minimum(np.abs(atlas, out=atlas), TAU, out=atlas)
            sums = atlas.sum(axis=1).sum(axis=2).ravel()
            self.cost[first : first + len(matrices)] = sums[: len(matrices)]


def llvmpipe_context() -> Any:
    """An OpenGL context that rasterises in software, on the calling thread."""
    os.environ |= {"LP_NUM_THREADS": "0", "LIBGL_ALWAYS_SOFTWARE": "1"}
    os.environ.setdefault("EGL_PLATFORM", "surfaceless")
    try:
        import moderngl

        context = moderngl.create_context(standalone=True, backend="egl")
    except Exception as error:  # glcontext raises plain exceptions
        raise SystemExit(f"The peer needs moderngl and Mesa's EGL ({error}).") from None
    if "llvmpipe" not in context.info["GL_RENDERER"]:
        raise SystemExit(f"OpenGL runs on {context.info['GL_RENDERER']}, not on llvmpipe.")
    return context
