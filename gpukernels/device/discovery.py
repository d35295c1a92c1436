"""Find GPUs through NVML, which creates no CUDA context.

A context made in a Dask client would take memory on GPU 0 and fix the device order before
the workers are told theirs.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

_FIRST_CUDA13_DRIVER = 13000
_FIRST_CUDA13_CAPABILITY = (7, 5)
_WORD_BITS = 64


@dataclass(frozen=True)
class Gpu:
    """One GPU, or one MIG slice of a GPU.

    Attributes
    ----------
    selector
        Its entry in ``CUDA_VISIBLE_DEVICES``: an index in PCI order, or a ``MIG-`` id.
    total_memory, free_memory
        Bytes, or None where NVML does not tell, as on a device that shares the host's memory.
    """

    selector: str
    uuid: str
    name: str
    capability: tuple[int, int]
    total_memory: int | None
    free_memory: int | None

    @property
    def is_slice(self) -> bool:
        """Whether it is a MIG slice."""
        return self.uuid.startswith("MIG-")


def find_gpus() -> list[Gpu]:
    """List the GPUs this process may use, in ``CUDA_VISIBLE_DEVICES`` order.

    As in CUDA, an unset variable means all, an empty one none, and the list ends at the first
    entry that names no GPU. Without a driver the list is empty.
    """
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    cards = _installed_cards()
    if setting is None:
        return [gpu for card, slices in cards for gpu in slices or [card]]
    visible: list[Gpu] = []
    for entry in setting.split(","):
        gpu = _look_up(entry.strip(), cards)
        if gpu is None or gpu in visible:
            break
        visible.append(gpu)
    return visible


def why_no_gpu() -> str | None:
    """Say what stops this process from using a GPU, or None. Starts no CUDA."""
    if not find_gpus():
        if _installed_cards():
            setting = os.environ.get("CUDA_VISIBLE_DEVICES")
            return f"CUDA_VISIBLE_DEVICES={setting!r} hides every GPU"
        return f"no NVIDIA GPU with a working driver was found{_driver_trouble()}"
    if find_spec("cupy") is None:
        return f"CuPy is not installed (run {cuda_install_command()})"
    return None


def cores_near(gpu: Gpu) -> frozenset[int]:
    """The cores on a GPU's socket, or none if NVML does not tell."""
    import pynvml

    try:
        handle = pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
        if gpu.is_slice:
            handle = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle)
        words = pynvml.nvmlDeviceGetCpuAffinity(handle, (os.cpu_count() or 1) // _WORD_BITS + 1)
    except pynvml.NVMLError:
        return frozenset()
    mask = sum(word << _WORD_BITS * at for at, word in enumerate(words))
    return frozenset(core for core in range(mask.bit_length()) if mask >> core & 1)


def cuda_install_command() -> str:
    """The command that installs the CUDA packages matching this machine's driver and cards."""
    nvml = _nvml()
    too_old = nvml is not None and (
        nvml.nvmlSystemGetCudaDriverVersion() < _FIRST_CUDA13_DRIVER
        or any(gpu.capability < _FIRST_CUDA13_CAPABILITY for gpu in find_gpus())
    )
    return f'pip install "gpuflow[{"cuda12" if too_old else "cuda13"}]"'


def _nvml() -> Any | None:
    import pynvml

    try:
        pynvml.nvmlInit()
        # Starting succeeds in a process that has done so before, whatever has happened since.
        pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError:
        return None
    return pynvml


def _driver_trouble() -> str:
    """NVML's complaint about a driver that is there, as after an update without a restart."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
        pass
    except pynvml.NVMLError as error:
        return f" (NVML: {str(error).rstrip('.')})"
    return ""


def _installed_cards() -> list[tuple[Gpu, list[Gpu]]]:
    """Each physical card with its MIG slices."""
    nvml = _nvml()
    if nvml is None:
        return []
    cards = []
    for index in range(nvml.nvmlDeviceGetCount()):
        try:
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            capability = tuple(nvml.nvmlDeviceGetCudaComputeCapability(handle))
            card = _describe(nvml, handle, capability, str(index))
            slices = [_describe(nvml, mig, capability) for mig in _mig_handles(nvml, handle)]
        except nvml.NVMLError:
            continue  # Fallen off the bus, or outside this job's device cgroup.
        cards.append((card, slices))
    return cards


def _mig_handles(nvml: Any, handle: Any) -> Iterator[Any]:
    try:
        if not nvml.nvmlDeviceGetMigMode(handle)[0]:
            return
    except nvml.NVMLError_NotSupported:
        return
    for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        try:
            yield nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index)
        except (nvml.NVMLError_NotFound, nvml.NVMLError_NoPermission):
            continue  # There is no such slice, or it is another job's.


def _describe(nvml: Any, handle: Any, capability: Any, selector: str | None = None) -> Gpu:
    uuid = nvml.nvmlDeviceGetUUID(handle)
    try:
        memory = nvml.nvmlDeviceGetMemoryInfo(handle)
        total, free = memory.total, memory.free
    except (nvml.NVMLError_NotSupported, nvml.NVMLError_NoPermission):
        total = free = None
    return Gpu(selector or uuid, uuid, nvml.nvmlDeviceGetName(handle), capability, total, free)


def _look_up(entry: str, cards: list[tuple[Gpu, list[Gpu]]]) -> Gpu | None:
    def named(gpu: Gpu) -> bool:
        is_uuid = entry.startswith(("GPU-", "MIG-"))
        return gpu.uuid.startswith(entry) if is_uuid else gpu.selector == entry

    if entry.startswith("MIG-GPU-") and "/" in entry:
        # The older MIG-GPU-uuid/instance/instance form, which NVML no longer lists.
        parent = entry.removeprefix("MIG-").partition("/")[0]
        card = next((card for card, slices in cards if slices and card.uuid == parent), None)
        return card and replace(
            card, selector=entry, uuid=entry, total_memory=None, free_memory=None
        )

    # A card in MIG mode stands for its first slice, as it does in CUDA.
    found = [(slices or [card])[0] for card, slices in cards if named(card)]
    found += [gpu for _, slices in cards for gpu in slices if named(gpu)]
    return found[0] if len(found) == 1 else None
