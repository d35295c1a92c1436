"""Loading modules, the launcher's checks, and tuning."""

import weakref
from pathlib import Path

import numpy as np
import pytest

from gpukernels.device.arrays import load_cupy
from gpukernels.device.launcher import LATER, device_limits
from gpukernels.device.modules import CudaModule
from gpukernels.device.tuning import Tuner

pytestmark = pytest.mark.cuda

MODULE = CudaModule(
    Path(__file__).with_name("scale.cu"),
    {"scale": [("float",)], "report_shape": [()], "vague": [()]},
)


@pytest.fixture
def cupy():
    return load_cupy()


@pytest.fixture
def stream(cupy):
    return cupy.cuda.get_current_stream()


@pytest.fixture
def scale():
    return MODULE.kernel("scale", "float")


@pytest.fixture
def values(cupy):
    return cupy.asarray(np.arange(300, dtype=np.float32))


def test_kernels_are_cached(scale):
    assert MODULE.kernel("scale", "float") is scale


@pytest.mark.emulator
def test_each_gpu_has_its_own_kernel_and_arrays(cupy, scale, values):
    with cupy.cuda.Device(1):
        other, stream = MODULE.kernel("scale", "float"), cupy.cuda.get_current_stream()
        assert other is not scale
        assert MODULE.kernel("scale", "float") is other
        with pytest.raises(ValueError, match="values is on GPU 0, not GPU 1"):
            other.launch(values, 1, 1, False, threads=1, stream=stream)
        with pytest.raises(ValueError, match="loaded on GPU 0, not GPU 1"):
            scale.launch(values, 1, 1, False, threads=1, stream=stream)


def test_only_declared_instances_with_exact_types_load():
    with pytest.raises(KeyError, match=r"scale<double> is not declared for scale\.cu"):
        MODULE.kernel("scale", "double")
    with pytest.raises(TypeError, match=r"declare count with one of .* not long"):
        MODULE.kernel("vague")


@pytest.mark.parametrize(
    ("header", "body", "location"),
    [("oops;", "", r"header\.cuh\(2\)"), ("", "oops;", r"main\.cu\(4\)")],
)
def test_compiler_errors_name_the_true_line(tmp_path, header, body, location):
    (tmp_path / "header.cuh").write_text(f"// one\n{header}\n// three\n")
    (tmp_path / "main.cu").write_text(
        f'// one\n#include "header.cuh"\n__global__ void run() {{\n{body}\n}}\n'
    )
    with pytest.raises(Exception, match=location + ": error"):
        CudaModule(tmp_path / "main.cu", {"run": [()]}).kernel("run")


def test_python_numbers_arrive_as_declared(scale, values, stream):
    scale.launch(values, 299, 0.5, True, threads=299, stream=stream)
    scale.launch(values, np.int64(2), 4, np.False_, threads=2, stream=stream)
    assert values.get().tolist() == [0, -2, *(-np.arange(2, 299) / 2), 299]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"threads": 257}, [2, 1, 1, 256, 1, 1]),
        ({"threads": (9, 4, 3), "block": (4, 4, 2)}, [3, 1, 2, 4, 4, 2]),
        ({"blocks": (2, 3), "block": 5}, [2, 3, 1, 5, 1, 1]),
        ({"threads": 0}, [0] * 6),
        ({"blocks": (4, 0)}, [0] * 6),
    ],
)
def test_launch_shapes(cupy, stream, options, expected):
    shape = cupy.zeros(6, np.uint32)
    MODULE.kernel("report_shape").launch(shape, stream=stream, **options)
    assert shape.get().tolist() == expected


def test_blocks_fit_the_compiled_kernel(scale):
    assert scale.max_block == 128
    assert scale.fitting_blocks(64, 256, 1024) == [64, 128]


def test_all_shared_memory_can_be_had_and_no_more(scale, values, stream):
    most = device_limits(0).shared_bytes
    scale.launch(values, 2, 3, False, threads=2, shared_bytes=most, stream=stream)
    with pytest.raises(ValueError, match=f"0 to {most} bytes, not {most + 1}"):
        scale.launch(values, 2, 3, False, threads=2, shared_bytes=most + 1, stream=stream)
    assert values.get()[1] == 3


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (lambda v: (v, 1, 1.0), TypeError, r"takes \(values, n_values, factor, negate\) and got 3"),
        (lambda v: (v.get(), 1, 1.0, True), TypeError, "values must be a device array"),
        (lambda v: (0, 1, 1.0, True), TypeError, "values must be a device array"),
        (lambda v: (v.view("i4"), 1, 1.0, True), TypeError, "must hold float32, not int32"),
        (lambda v: (v[::2], 1, 1.0, True), ValueError, "must be C-contiguous"),
        (lambda v: (v.view("u1")[1:9].view("f4"), 1, 1.0, True), ValueError, "aligned to 4"),
        (lambda v: (v, 1.0, 1.0, True), TypeError, "n_values must be uint32, not float"),
        (lambda v: (v, v, 1.0, True), TypeError, "n_values must be uint32, not ndarray"),
        (lambda v: (v, -1, 1.0, True), ValueError, "-1 does not fit uint32"),
        (lambda v: (v, 2**32, 1.0, True), ValueError, "4294967296 does not fit uint32"),
        (lambda v: (v, 1, "1", True), TypeError, "factor must be float32, not str"),
        (lambda v: (v, 1, 1.0, 1), TypeError, "negate must be bool, not int"),
    ],
)
def test_bad_arguments(scale, values, stream, arguments, error, message):
    with pytest.raises(error, match=f"Cannot launch scale<float>: .*{message}"):
        scale.launch(*arguments(values), threads=1, stream=stream)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, TypeError, "either threads or blocks"),
        ({"threads": 1, "blocks": 1}, TypeError, "either threads or blocks"),
        ({"blocks": 1, "block": 0}, ValueError, "1 to 128 threads"),
        ({"blocks": 1, "block": (16, 9)}, ValueError, "1 to 128 threads"),
        ({"blocks": 1, "block": (1, 1, 65)}, ValueError, "a block of"),
        ({"blocks": -1}, ValueError, "a grid of"),
        ({"blocks": 2**31}, ValueError, "a grid of"),
        ({"blocks": (1, 65_536)}, ValueError, "a grid of"),
        ({"threads": (1, 1, 65_536)}, ValueError, "a grid of"),
        ({"blocks": (1, 1, 1, 2)}, ValueError, "one to three dimensions"),
        ({"blocks": 1, "shared_bytes": -1}, ValueError, "shared memory must be"),
    ],
)
def test_bad_launch_shapes(scale, values, stream, options, error, message):
    with pytest.raises(error, match=message):
        scale.launch(values, 1, 1.0, True, stream=stream, **options)


def test_a_bound_launch_repeats_and_a_change_holds_for_one_launch(scale, values, stream):
    double = scale.bind(values, 3, 2, False, threads=3, stream=stream)
    assert values.get()[:4].tolist() == [0, 1, 2, 3]
    double()
    double(factor=5, n_values=2)
    double()
    assert values.get()[:4].tolist() == [0, 20, 8, 3]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (lambda v: {}, TypeError, "values was left for later"),
        (lambda v: {"factor": 2}, TypeError, "values was left for later"),
        (lambda v: {"values": LATER}, TypeError, "values must be a device array"),
        (lambda v: {"values": v[::2]}, ValueError, "values must be C-contiguous"),
        (lambda v: {"values": v, "n_values": -1}, ValueError, "-1 does not fit uint32"),
        (lambda v: {"values": v, "size": 1}, TypeError, r"negate\) and no size"),
    ],
)
def test_bad_changes(scale, values, stream, changes, error, message):
    launch = scale.bind(LATER, 1, 1.0, True, threads=1, stream=stream)
    with pytest.raises(error, match=f"Cannot launch scale<float>: .*{message}"):
        launch(**changes(values))


@pytest.mark.emulator
def test_a_bound_launch_refuses_another_gpu(cupy, scale, values, stream):
    launch = scale.bind(values, 1, 1, False, threads=1, stream=stream)
    with cupy.cuda.Device(1), pytest.raises(ValueError, match="loaded on GPU 0, not GPU 1"):
        launch()


def test_a_bound_launch_takes_another_stream_and_keeps_no_array_given_later(cupy, scale):
    first, second = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    launch = scale.bind(LATER, 2, 3, False, threads=2, stream=first)
    with second:
        values = cupy.asarray(np.float32([1, 2]))
        launch(second, values=values)
        assert values.get().tolist() == [3, 6]
    alive = weakref.ref(values)
    del values
    assert alive() is None


@pytest.mark.emulator
def test_the_tuner_binds_each_shape_once(scale, values, stream):
    sizes, bound = (300, 10, 100), []

    def bind(size):
        bound.append(size)
        return scale.bind(values, size, 2, False, threads=size, stream=stream)

    launch = Tuner().bind("work", sizes, stream, bind)
    for _ in range(9):
        launch()
    assert bound == [*sizes]
    assert values.get()[[1, 10, 100]].tolist() == [2**9, 10 * 2**4, 100 * 2**2]


@pytest.mark.emulator  # where time is a count of memory accesses, so this cannot be flaky
@pytest.mark.parametrize("sizes", [(10, 100, 300), (300, 10, 100), (100, 300, 10)])
def test_the_tuner_tries_all_then_keeps_the_cheapest(scale, values, stream, sizes):
    tuner = Tuner()

    def launch(key):
        with tuner.choose(key, sizes, stream) as size:
            scale.launch(values, size, 1, False, threads=size, stream=stream)
        return size

    assert [launch("work") for _ in range(9)] == [*sizes, *sizes, 10, 10, 10]
    assert [launch("other work") for _ in range(3)] == [*sizes]
    assert launch("work") == 10


def test_the_tuner_settles_and_does_not_count_a_failed_launch(scale, values, stream):
    tuner, chosen = Tuner(), []
    with pytest.raises(TypeError), tuner.choose("work", (32, 64), stream):
        scale.launch(threads=1, stream=stream)
    for _ in range(7):
        with tuner.choose("work", (32, 64), stream) as block:
            scale.launch(values, 300, 2, False, threads=300, block=block, stream=stream)
        chosen.append(block)
    assert chosen == [32, 64, 32, 64, *[chosen[4]] * 3]
    assert values.get()[1] == 2**7
