"""Poses on the GPU: the host side of ``pose.cu`` and ``search.cu``.

All work is queued on CuPy's current stream, in memory from its pool, so a caller's arrays need
no waits and a repeated call allocates nothing from the driver.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from gpukernels._arithmetic import ceil_div
from gpukernels.device.arrays import (
    Array,
    DeviceArray,
    HostArray,
    is_device_array,
    load_cupy,
    to_host,
)
from gpukernels.device.launcher import LATER, BoundLaunch, device_limits
from gpukernels.device.modules import CudaModule
from gpukernels.device.transfers import to_device
from gpukernels.device.tuning import Tuner
from gpukernels.pose.cameras import View
from gpukernels.pose.records import Found, Observed, Overlap, Searches, Strategy
from gpukernels.pose.rig import Model

_PLAIN: list[tuple[str, ...]] = [()]
_SPILLED_OR_NOT: list[tuple[str, ...]] = [("false",), ("true",)]
_NO_FUSING = ("--fmad=false",)

MODULE = CudaModule(
    Path(__file__).with_name("pose.cu"),
    {
        "pose_joints": _PLAIN,
        "skin_vertices": _PLAIN,
        "draw_images": _SPILLED_OR_NOT,
        "score_poses": _SPILLED_OR_NOT,
        "observe_frames": _PLAIN,
        "compare_images": _PLAIN,
        "count_overlap": _PLAIN,
        "shortlist_costs": _PLAIN,
    },
    _NO_FUSING,
)
SEARCH_MODULE = CudaModule(
    Path(__file__).with_name("search.cu"), {"advance_searches": _PLAIN}, _NO_FUSING
)

# A tile covers the model's box, not the image. A smaller one lets more blocks share a
# multiprocessor, and a larger one draws a large model in fewer goes.
_TILE_PIXELS = (2048, 4096, 8192)
_BLOCKS = (128, 256)
# Beyond this the vertices spill to global memory, or too few blocks would fit.
_MESH_SHARED_BYTES = 28 << 10
_SPILL_BLOCKS_PER_MULTIPROCESSOR = 4
_SPILL_BYTES = 64 << 20
_PIXELS_PER_OBSERVING_BLOCK = 8192

_TUNER: Tuner[tuple[int, int]] = Tuner()

Record = TypeVar("Record", Model, View, Strategy, Searches)


def spill_bytes(n_vertices: int, n_joints: int) -> int:
    """The most global memory that vertices take while they are drawn."""
    fits = _mesh_bytes(n_vertices, n_joints) <= _MESH_SHARED_BYTES
    return 0 if fits else max(_SPILL_BYTES, 16 * n_vertices)


def _mesh_bytes(n_vertices: int, n_joints: int) -> int:
    return 12 * n_vertices + 48 * n_joints


class CudaEngine:
    """Runs each operation of `CpuEngine` on device arrays."""

    def __init__(self, model: Model | None, view: View | None) -> None:
        self._cupy = load_cupy()
        self._stream = self._cupy.cuda.get_current_stream()
        if model is not None:
            self._model = self._uploaded(model)
        if view is not None:
            self._view = self._uploaded(view)

    def floats(self, array: Array) -> DeviceArray:
        """`array` as the kernels take it."""
        if not is_device_array(array):
            with np.errstate(over="ignore"):  # too large a value makes its pose invalid
                return to_device(np.ascontiguousarray(array, np.float32))
        ready: DeviceArray = array
        if ready.dtype == np.float32 and ready.flags.c_contiguous and not ready.data.ptr % 16:
            return ready
        return self._copy_as(array, np.float32)

    def kinematics(self, poses: DeviceArray) -> tuple[DeviceArray, DeviceArray]:
        """The world and skinning matrices, each (n, J, 3, 4)."""
        pose_joints, world, skinning = self._bind_kinematics(poses)
        pose_joints()
        return world, skinning

    def skin(self, skinning: DeviceArray) -> DeviceArray:
        """The vertices, (n, V, 3)."""
        n, n_joints = skinning.shape[:2]
        vertices = self._empty(n, self._model.influence_joint.shape[1], 3)
        arguments = skinning, n, n_joints, *self._influences(), vertices
        self._launch("skin_vertices", *arguments, threads=vertices.size // 3)
        return vertices

    def rasterize(self, vertices: DeviceArray, faces: Array) -> DeviceArray:
        """The images, (n, rows, cols)."""
        n, n_vertices = vertices.shape[:2]
        images = self._empty(n, *self._view.background.shape)
        mesh = vertices, n, n_vertices, to_device(faces), len(faces)
        self._bind_drawing("draw_images", (*mesh, *self._camera()), images, n, n_vertices, 0)()
        return images

    def observe(self, frames: Array, mask: Array | None, unit: float, tau: np.float32) -> Observed:
        """Get (n, rows, cols) `frames` ready. `mask` has one image, or one for each."""
        n, view = len(frames), self._view
        depth = self._copy_as(frames, np.float32).reshape(n, -1)
        masks = self._empty(0, dtype=bool) if mask is None else self._copy_as(mask, bool)
        empty_ticks, n_valid = (self._cupy.zeros(n, np.uint64) for _ in range(2))
        self._launch(
            "observe_frames",
            *(depth, depth.shape[1], masks, len(masks), unit),
            *(view.pinhole, view.background, tau, empty_ticks, n_valid),
            blocks=(n, ceil_div(depth.shape[1], _PIXELS_PER_OBSERVING_BLOCK)),
        )
        return Observed(depth, empty_ticks, n_valid.view(np.int64), tau)

    def compare(self, images: DeviceArray, observed: Observed) -> DeviceArray:
        """The (frames, n) costs of (groups, n, rows, cols) `images`."""
        (n_groups, n), (n_frames, n_pixels) = images.shape[:2], observed.depth.shape
        cost = self._empty(n_frames, n, dtype=np.float64)
        frames = observed.depth, n_frames // n_groups, n_pixels, observed.tau
        self._launch("compare_images", images, n, *frames, cost, blocks=cost.size)
        return cost

    def score(self, poses: DeviceArray, observed: Observed) -> DeviceArray:
        """The (frames, n) costs of (groups, n, P) `poses`. Each group has its share of frames."""
        n_frames, share = len(observed.depth), len(observed.depth) // len(poses)
        cost = self._empty(n_frames, poses.shape[1], dtype=np.float64)
        first_frames = to_device(np.arange(0, n_frames, share, dtype=np.int32))
        score, _ = self._bind_scoring(poses, observed, first_frames, cost)
        score()
        return cost

    def shortlist(self, cost: DeviceArray, cutoff: HostArray) -> tuple[HostArray, ...]:
        """On the host: the flat places and values of finite costs up to each frame's `cutoff`,
        in any order, and each frame's count of infinite ones."""
        at, values = self._empty(cost.size, dtype=np.int64), self._empty(cost.size, dtype=float)
        counts = self._cupy.zeros(1 + len(cost), np.uint64)
        given = cost, cost.size, cost.shape[1], to_device(cutoff)
        self._launch("shortlist_costs", *given, at, values, counts, threads=cost.size)
        counted = to_host(counts).view(np.int64)
        return to_host(at[: counted[0]]), to_host(values[: counted[0]]), counted[1:]

    def search(self, observed: Observed, strategy: Strategy, searches: Searches) -> Found:
        """The best pose that each search finds. Only these return to the host."""
        plan, own = self._uploaded(strategy), self._uploaded(searches)
        (n, length), n_dimensions, population = own.start.shape, len(plan.step), plan.population
        state = self._empty(n, n_dimensions + 1 + population // 2, n_dimensions, dtype=float)
        samples = self._empty(n, population, length)
        cost, best_costs = self._empty(n, population, dtype=float), self._empty(n, 2, dtype=float)
        score, world = self._bind_scoring(samples, observed, own.frame, cost)
        arguments = (
            *(plan.generations, population, length, n_dimensions, plan.driver, plan.entry),
            *(plan.step, plan.weights, len(plan.weights), plan.blend, own.limits, own.key),
            *(own.likeliest, own.stiffness, plan.home, own.leaving, plan.near),
            *(plan.clearance, len(plan.clearance), plan.floor_weight),
            *(world, cost, own.covariance, state, samples, own.start, best_costs),
        )
        advance = SEARCH_MODULE.kernel("advance_searches").bind(
            LATER, *arguments, blocks=n, block=128, stream=self._stream
        )
        advance(generation=0)
        for generation in range(1, plan.generations + 1):
            score()
            advance(generation=generation)
        return Found(to_host(own.start), *to_host(best_costs).T)

    def overlap(self, skinning: DeviceArray, observed: Observed, above: float) -> Overlap:
        """Draw one pose for each frame, and count the pixels that are higher than `above`."""
        images = self.rasterize(self.skin(skinning), self._model.faces)
        counts = self._empty(len(images), 3, dtype=float)
        frames = observed.depth, observed.depth.shape[1]
        self._launch("count_overlap", images, *frames, above, counts, blocks=len(images))
        return Overlap(*to_host(counts).T)

    def _bind_kinematics(self, poses: DeviceArray) -> tuple[BoundLaunch, DeviceArray, DeviceArray]:
        """A launch, and the world and skinning matrices that it fills."""
        model, n = self._model, len(poses)
        world, skinning = (self._empty(n, len(model.parents), 3, 4) for _ in range(2))
        tree = model.parents, len(model.parents), model.rest_local, model.inverse_bind
        launch = MODULE.kernel("pose_joints").bind(
            poses, n, *tree, world, skinning, threads=n, block=128, stream=self._stream
        )
        return launch, world, skinning

    def _bind_scoring(
        self, poses: DeviceArray, observed: Observed, first_frames: DeviceArray, cost: DeviceArray
    ) -> tuple[Callable[[], None], DeviceArray]:
        """The launches that fill `cost` from what the contiguous `poses` then hold, and the
        world matrices that they leave."""
        model, (n_groups, n) = self._model, poses.shape[:2]
        pose_joints, world, skinning = self._bind_kinematics(poses.reshape(n_groups * n, -1))
        arguments = (
            *(skinning, len(model.parents), *self._influences(), model.faces, len(model.faces)),
            *(*self._camera(), observed.depth, observed.empty_ticks, observed.tau),
            *(first_frames, n_groups * n, n, len(cost) // n_groups),
        )
        mesh = model.influence_joint.shape[1], len(model.parents)
        score_poses = self._bind_drawing("score_poses", arguments, cost, n_groups * n, *mesh)

        def score() -> None:
            pose_joints()
            score_poses()

        return score, world

    def _bind_drawing(
        self,
        name: str,
        arguments: tuple[Any, ...],
        output: DeviceArray,
        n_meshes: int,
        n_vertices: int,
        n_joints: int,
    ) -> Callable[[], None]:
        """A launch that draws a mesh a block, in the shape that is fastest on this GPU."""
        mesh_bytes, blocks, spill_blocks = _mesh_bytes(n_vertices, n_joints), n_meshes, 0
        if room := spill_bytes(n_vertices, n_joints):
            limits = device_limits(self._cupy.cuda.runtime.getDevice())
            resident = _SPILL_BLOCKS_PER_MULTIPROCESSOR * limits.multiprocessors
            affordable = room // (16 * n_vertices)
            mesh_bytes, blocks = 0, min(n_meshes, resident, affordable)
            spill_blocks = blocks
        spill = self._empty(spill_blocks, 4 * n_vertices, dtype=np.int32)
        kernel = MODULE.kernel(name, "true" if spill_blocks else "false")
        shape = self._view.background.shape
        smallest, *larger = _TILE_PIXELS
        tiles = [smallest, *(tile for tile in larger if tile < 2 * shape[0] * shape[1])]
        shapes = [(block, tile) for tile in tiles for block in kernel.fitting_blocks(*_BLOCKS)]
        # Launches are compared by their time, so they must be within a few percent in size.
        size = round(16 * np.log2(output.size)), round(16 * np.log2(n_meshes))

        def bind(launch_shape: tuple[int, int]) -> BoundLaunch:
            block, tile = launch_shape
            return kernel.bind(
                *(*arguments, tile, spill, output),
                blocks=blocks,
                block=block,
                shared_bytes=4 * tile + mesh_bytes,
                stream=self._stream,
            )

        return _TUNER.bind((name, n_vertices, shape, size), shapes, self._stream, bind)

    def _influences(self) -> tuple[Any, ...]:
        model = self._model
        return model.influence_joint, model.influence_point, *model.influence_joint.shape

    def _camera(self) -> tuple[Any, ...]:
        view = self._view
        optics = view.lens, view.transform, view.pinhole, view.cull
        return *optics, view.background, *view.background.shape

    def _launch(self, name: str, *arguments: Any, **shape: Any) -> None:
        MODULE.kernel(name).launch(*arguments, stream=self._stream, **shape)

    def _empty(self, *shape: int, dtype: DTypeLike = np.float32) -> DeviceArray:
        return self._cupy.empty(shape, dtype)

    def _copy_as(self, array: Array, dtype: DTypeLike) -> DeviceArray:
        """Converted on the device, so that 16-bit frames cross the bus as 16 bits."""
        if not is_device_array(array):
            array = to_device(array)
            if array.dtype == dtype:
                return array
        copy = self._empty(*array.shape, dtype=dtype)
        self._cupy.copyto(copy, array, casting="unsafe")
        return copy

    def _uploaded(self, record: Record) -> Record:
        fields: list[Any] = [
            to_device(field) if isinstance(field, np.ndarray) else field for field in record
        ]
        return type(record)(*fields)
