"""Which GPUs a process may use, on a made-up machine with MIG and a lost card."""

import sys
from types import SimpleNamespace

import pytest

from gpukernels.device import cuda_install_command, discovery, find_gpus, why_no_gpu

FIRST, SECOND, SLICED = "GPU-aa11-0000", "GPU-aa22-0000", "GPU-cc33-0000"
SLICES = {0: "MIG-dd44-0000", 2: "MIG-ee55-0000"}


class NvmlError(Exception):
    pass


class NotFoundError(NvmlError):
    pass


class NotSupportedError(NvmlError):
    pass


class NoPermissionError(NvmlError):
    pass


class NoDriverError(NvmlError):
    pass


def fail(error):
    raise error


def memory_of(handle):
    if handle == SECOND:
        raise NotSupportedError
    return SimpleNamespace(total=80, free=70)


@pytest.fixture
def nvml(monkeypatch):
    """Two whole cards, one cut into two slices, and one off the bus. Handles are UUIDs."""
    cards = [FIRST, SECOND, SLICED, None]
    fake = SimpleNamespace(
        NVMLError=NvmlError,
        NVMLError_NotFound=NotFoundError,
        NVMLError_NotSupported=NotSupportedError,
        NVMLError_NoPermission=NoPermissionError,
        NVMLError_LibraryNotFound=NoDriverError,
        NVMLError_DriverNotLoaded=NoDriverError,
        nvmlInit=lambda: None,
        nvmlSystemGetCudaDriverVersion=lambda: 13000,
        nvmlDeviceGetCount=lambda: len(cards),
        nvmlDeviceGetHandleByIndex=lambda index: cards[index] or fail(NvmlError),
        nvmlDeviceGetCudaComputeCapability=lambda handle: (7, 0) if handle == SECOND else (9, 0),
        nvmlDeviceGetUUID=lambda handle: handle,
        nvmlDeviceGetName=lambda handle: "Card",
        nvmlDeviceGetMemoryInfo=memory_of,
        nvmlDeviceGetMigMode=lambda handle: (
            fail(NotSupportedError) if handle == SECOND else [int(handle == SLICED), 0]
        ),
        nvmlDeviceGetMaxMigDeviceCount=lambda handle: 7,
        nvmlDeviceGetMigDeviceHandleByIndex=lambda _, at: SLICES.get(at) or fail(NotFoundError),
    )
    monkeypatch.setitem(sys.modules, "pynvml", fake)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    return fake


def test_unset_means_every_card_or_its_slices(nvml):
    assert find_gpus() == [
        discovery.Gpu("0", FIRST, "Card", (9, 0), 80, 70),
        discovery.Gpu("1", SECOND, "Card", (7, 0), None, None),
        *(discovery.Gpu(uuid, uuid, "Card", (9, 0), 80, 70) for uuid in SLICES.values()),
    ]


@pytest.mark.parametrize(
    ("setting", "selectors"),
    [
        ("", []),
        ("-1", []),
        ("none", []),
        ("9", []),
        ("3", []),
        ("1", ["1"]),
        ("1,0", ["1", "0"]),
        ("1, 0", ["1", "0"]),
        ("0,", ["0"]),
        ("0,-1,1", ["0"]),
        ("0,9,1", ["0"]),
        ("0,0", ["0"]),
        (f"0,{FIRST},1", ["0"]),
        (f"{SECOND},{FIRST}", ["1", "0"]),
        ("GPU-aa2", ["1"]),
        ("GPU-aa", []),
        ("GPU-ff", []),
        (f"1,{FIRST}", ["1", "0"]),
        (SLICES[2], [SLICES[2]]),
        ("MIG-ee", [SLICES[2]]),
        ("MIG-ff", []),
        ("2", [SLICES[0]]),
        (SLICED, [SLICES[0]]),
        (f"MIG-{SLICED}/1/0", [f"MIG-{SLICED}/1/0"]),
        (f"MIG-{FIRST}/1/0", []),
    ],
)
def test_visible_devices(nvml, monkeypatch, setting, selectors):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert [gpu.selector for gpu in find_gpus()] == selectors


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        ("nvmlInit", NoDriverError("Driver Not Loaded"), ""),
        ("nvmlInit", NvmlError("Version mismatch."), " (NVML: Version mismatch)"),
        ("nvmlDeviceGetCount", NvmlError(), ""),
    ],
)
def test_no_working_driver(nvml, call, error, cause):
    setattr(nvml, call, lambda: fail(error))
    assert find_gpus() == []
    assert why_no_gpu() == f"no NVIDIA GPU with a working driver was found{cause}"


def test_another_jobs_slice_does_not_hide_ours(nvml):
    nvml.nvmlDeviceGetMigDeviceHandleByIndex = lambda _, at: (
        SLICES[2] if at == 2 else fail(NoPermissionError)
    )
    assert [gpu.selector for gpu in find_gpus()] == ["0", "1", SLICES[2]]


def test_the_cores_near_a_card_or_its_slice(nvml):
    masks = {FIRST: [0b110, 1 << 63 | 1], SLICED: [0b1000, 0]}
    nvml.nvmlDeviceGetHandleByUUID = lambda uuid: uuid
    nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle = lambda handle: SLICED
    nvml.nvmlDeviceGetCpuAffinity = lambda handle, _: masks.get(handle) or fail(NotSupportedError)
    assert list(map(discovery.cores_near, find_gpus())) == [{1, 2, 64, 127}, set(), {3}, {3}]


def test_hidden_gpus_are_named_as_the_cause(nvml, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    assert why_no_gpu() == "CUDA_VISIBLE_DEVICES='-1' hides every GPU"


@pytest.mark.parametrize(
    ("driver", "card", "extra"),
    [(13000, "0", "cuda13"), (12080, "0", "cuda12"), (13000, "1", "cuda12")],
)
def test_missing_cupy_names_the_extra_that_fits(nvml, monkeypatch, driver, card, extra):
    nvml.nvmlSystemGetCudaDriverVersion = lambda: driver
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", card)
    monkeypatch.setattr(discovery, "find_spec", lambda name: None)
    assert cuda_install_command() == f'pip install "gpuflow[{extra}]"'
    assert cuda_install_command() in why_no_gpu()
