"""What a job, or a workflow of several, tells the runtime."""

import copy
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from numpy.typing import NDArray

from gpuflow.io.result import Output, ResultStore
from gpuflow.io.source import Region, Source, Stamp
from gpuflow.runtime.api.equipment import Equipment
from gpuflow.runtime.api.foresight import foresee
from gpukernels._arithmetic import ceil_div
from gpukernels.device import Backend, Device

#: The partial result of one part: named host arrays, which can be saved without pickling.
Arrays: TypeAlias = Mapping[str, NDArray[Any]]

T = TypeVar("T")

_BYTES_PER_CPU_SECOND = 400e6


@dataclass(frozen=True)
class Units:
    """The work units: every *part* of the output crossed with every *step* of the input.

    Parts are independent of each other, while steps are reduced over. Units must follow from
    the input and the parameters alone.

    Attributes
    ----------
    groups
        Consecutive ranges of part numbers, from 0. The parts of a group read the same stored
        objects, so the planner keeps them in one task if they fit.
    """

    groups: Sequence[range]
    n_steps: int

    def __len__(self) -> int:
        return self.groups[-1].stop * self.n_steps

    def group_of(self, parts: range) -> range:
        """The group that holds `parts`."""
        return self.groups[bisect_right(self.groups, parts.start, key=lambda g: g.start) - 1]


class Share(NamedTuple):
    """Some work units. Unless the job is a map, `steps` must be all of them."""

    parts: Sequence[int]
    steps: range


class Load(NamedTuple):
    """How much input some units are: in the job's `item`s for progress, and in decoded bytes."""

    items: float
    nbytes: int


@dataclass(frozen=True)
class Setting:
    """How a task runs. None of this may change its result.

    Attributes
    ----------
    gpu_share
        Halved each time the GPU runs out of memory. Scale batches on the device by it.
    writers
        Threads that the runtime stores output with. Their memory is not the job's.
    readers
        Batches that are read at the same time. Only the first is in the job's memory.
    decodes_on_gpu
        Whether there is room to try the GPU's decoder on the source.
    """

    backend: Backend
    threads: int
    batch_steps: int
    gpu_share: float = field(default=1.0, kw_only=True)
    writers: int = field(default=0, kw_only=True)
    readers: int = field(default=1, kw_only=True)
    decodes_on_gpu: bool = field(default=False, kw_only=True)


@dataclass(frozen=True)
class Context(Setting):
    """What a running task has.

    Attributes
    ----------
    result
        For output that belongs to a single step and needs no merging. Such writes may be repeated.
    resources
        Closed when the task ends.
    saved
        For a `Job.sequential` job that resumes: the snapshot to continue from.
    equipment
        What the runtime keeps on this worker between tasks.
    device
        `backend`, or ``"auto"`` on a GPU that the user did not insist on.
    """

    result: ResultStore
    resources: ExitStack
    saved: Sequence[Arrays] | None = None
    equipment: Equipment = field(default_factory=Equipment, kw_only=True)
    device: Device = field(default="cpu", kw_only=True)


@dataclass(frozen=True)
class Memory:
    """The most bytes that a task holds, by purpose, and the size of its partial result."""

    host: Mapping[str, int] = field(default_factory=dict)
    gpu: Mapping[str, int] = field(default_factory=dict)
    partial: int = 0


@dataclass(frozen=True)
class Demand:
    """How a task reads its source's frames through a `Feed`.

    Attributes
    ----------
    shape, slots
        The largest region, and how many regions are held at once.
    takes_gpu_frames
        Whether frames that were decoded on the GPU may stay there.
    useful_readers
        How many batches to read at the same time, memory permitting.
    ahead
        The host memory that readers beyond the first take, by purpose.
    counts_buffers
        Whether the job's memory and `ahead` include a region for each slot.
    """

    shape: tuple[int, ...]
    slots: int = 1
    takes_gpu_frames: bool = False
    useful_readers: int = 1
    ahead: Mapping[str, int] = field(default_factory=dict)
    counts_buffers: bool = False


class Accumulator(Protocol):
    """The running state of one task."""

    def add(self, steps: range, batch: Any) -> None:
        """Take in what the job's reader returned for `steps`. It is valid until this returns."""

    def snapshot(self) -> Sequence[Arrays]:
        """The partial result of each part so far. It need only be valid until the next `add`."""


class Stages(Protocol):
    """What `Workflow.conduct` runs its jobs with.

    A stage is known by its job's name, parameters and units, and by the stages before it. One
    that an earlier run finished returns at once.
    """

    def compute(self, job: "Job") -> ResultStore:
        """Run a job whose outputs are arrays of the result."""

    def scratch(self, job: "Job") -> ResultStore:
        """Run a job into a store of its own, which is deleted once the result is complete."""

    def fits(self, job: "Job") -> bool:
        """Whether the workers have the memory for a job."""

    def store(self, *outputs: Output) -> None:
        """Add small arrays, given with their values, to the result."""

    def summarise(self, **facts: Any) -> None:
        """Add JSON data to the result's ``summary``, which ``gpuflow info`` prints.

        A list of dicts with the same keys is a table.
        """

    def say(self, message: str) -> None:
        """Tell the user something that is no fault, unless the run is quiet."""

    def warn(self, message: str) -> None:
        """Record a warning in the result, and give it to the user."""


class SpotCheck(Protocol):
    """Repeats a little of an earlier run's work before the rest of it is reused."""

    def evidence(self, result: ResultStore) -> Any:
        """JSON data that the finished result keeps as its attribute ``spot_check``."""

    def confirm(self, result: ResultStore, on_a_worker: "OnAWorker") -> str:
        """Say what was found, or raise `ResultConflictError`."""


class OnAWorker(Protocol):
    """Calls a function where the tasks run, and returns its small result."""

    def __call__(self, function: Callable[[Setting], T], reads: Source | None) -> T:
        """Only a worker that can read `reads` is chosen."""


class Workflow(ABC):
    """What `run` takes. A `Job` is a workflow of one stage.

    Attributes
    ----------
    name
        Names it in results and on the dashboard.
    uses_gpu
        False if it has no kernel, and so runs on the CPU whatever `device` says.
    source
        The main input.
    other_files
        Local inputs that are no `Source`. They are protected; `parameters` covers their content.
    spot_check
        For work that depends on more than `parameters` can say.
    """

    name: str
    uses_gpu = True
    source: Source
    other_files: Sequence[str] = ()
    spot_check: SpotCheck | None = None

    @abstractmethod
    def parameters(self) -> dict[str, Any]:
        """As JSON data, all that decides the result besides the sources. Hash large values."""

    def other_sources(self) -> Mapping[str, Source]:
        """Further inputs, by name. Like `source`, they are protected and watched for changes."""
        return {}

    def cpu_seconds(self) -> float:
        """Roughly the time on one core. It decides whether a cluster repays its start."""
        return sum(job.cpu_seconds() for job in self.outline(lambda job: True))

    def outline(self, fits: Callable[["Job"], bool]) -> Sequence["Job"]:
        """The stages as far as they can be foreseen, for ``--dry-run`` and an early refusal.

        By default, those that `conduct` starts before it first reads a stage's store. These jobs
        are planned and never run, so `PENDING` can stand for an earlier one's store.
        """
        return foresee(self.conduct, fits)

    @abstractmethod
    def conduct(self, stages: Stages) -> None:
        """Run the stages. This is in the client, so it should touch only small arrays.

        It starts from the top when a run resumes. If it reads the input itself, a hash of what
        it read belongs in the parameters of the next stage.
        """


class Job(Workflow):
    """One pass over work units. It holds no scheduling, retry, progress or resume code.

    A job is pickled to each worker once. Any attribute that is a `Source`, also of a job that
    it holds, is first made readable from there. Its methods must be pure, since any task may run
    twice.

    Attributes
    ----------
    item
        What the progress bar counts.
    sequential
        True if each step needs the state that the one before left. A part's steps then run in
        order in one task, nothing is merged, and `start` continues from `Context.saved`.
    worth_keeping
        False if it is so short that a run which has got no further has nothing to lose.
    paced
        True if a step may take any time. Batches then start at one step, and grow towards
        `batch_steps` only while they stay brief, so that progress shows and a stop is prompt.
    fills_batches
        True if a short batch takes a GPU about as long as a full one. Steps are then not spread
        over more tasks than there are batches or workers.
    """

    item = "frames"
    sequential = False
    worth_keeping = True
    paced = False
    fills_batches = False

    @property
    def stage_name(self) -> str:
        """What its saved work is filed under. That must stay the same from release to release."""
        return self.name

    def cpu_seconds(self) -> float:
        """Roughly the time on one core. By default, that of reading the source."""
        return self.source.nbytes / _BYTES_PER_CPU_SECOND

    def outline(self, fits: Callable[["Job"], bool]) -> Sequence["Job"]:
        """Run alone, a job is its only stage."""
        return [self]

    def conduct(self, stages: Stages) -> None:
        """Run alone, a job is its only stage."""
        stages.compute(self)

    def outputs(self) -> Sequence[Output]:
        """The arrays of the result. A job that saves only pieces has none."""
        return ()

    @abstractmethod
    def units(self) -> Units:
        """The work units."""

    @abstractmethod
    def stamps(self, group: range, step: int) -> Iterable[Stamp]:
        """The present state of the stored objects behind one step of a group."""

    @abstractmethod
    def load(self, parts: range, steps: range) -> Load:
        """How much input these units are."""

    @abstractmethod
    def memory(self, parts: range, setting: Setting) -> Memory:
        """What a task needs for `parts`."""

    def batch_steps(self, parts: range, backend: Backend) -> int:
        """How many steps to read and add at a time, memory permitting."""
        return 1

    def frame_demand(self, parts: range, setting: Setting) -> Demand | None:
        """For the runtime: what the job asks of a `Feed`, if it uses one."""
        return None

    @abstractmethod
    def reader(self, parts: range, context: Context) -> Callable[[range], Any]:
        """A function that reads a batch of steps. It runs in a thread, one batch ahead of `add`."""

    @abstractmethod
    def start(self, parts: range, context: Context) -> Accumulator:
        """An empty accumulator for `parts`."""

    @abstractmethod
    def merge(self, earlier: Arrays, later: Arrays) -> Arrays:
        """Combine one part's results for adjacent steps, changing neither.

        The worker count decides how merges nest, so this must be exactly associative: sum in
        integers or fixed point.
        """

    @abstractmethod
    def write(self, part: int, arrays: Arrays, result: ResultStore) -> None:
        """Store one part, given its result over all steps."""

    def finish(self, result: ResultStore) -> Sequence[str]:
        """Run in the client once all parts are stored. Returns warnings for the user."""
        return ()

    def units_behind(self, output: Output, chunk: Region) -> Share:
        """The units that write one chunk, to repair it. If they do not, all are run."""
        units = self.units()
        parts = range(units.groups[-1].stop)
        return Share(matching_chunk(output, chunk, parts), range(units.n_steps))

    def steps_behind(self, piece: str) -> range:
        """The same for the steps that save a piece."""
        return range(self.units().n_steps)


def matching_chunk(output: Output, chunk: Region, numbers: range) -> range:
    """The chunk's place along an axis with a chunk for each of `numbers`, or else all of them."""
    for length, size, cut in zip(output.shape, output.chunks, chunk, strict=True):
        if ceil_div(length, max(1, size)) == len(numbers):
            return numbers[cut.start // max(1, size) :][:1]
    return numbers


def sources_of(job: Job) -> Iterator[Source]:
    """The sources that a job's tasks may read."""
    for value in vars(job).values():
        if isinstance(value, Job):
            yield from sources_of(value)
        elif isinstance(value, Source):
            yield value


def with_sources(job: Job, replacement: Callable[[Source], Source]) -> Job:
    """A copy of `job` with the replacement of each of its sources."""
    job = copy.copy(job)
    for name, value in list(vars(job).items()):
        if isinstance(value, Job):
            setattr(job, name, with_sources(value, replacement))
        elif isinstance(value, Source):
            setattr(job, name, replacement(value))
    return job
