"""A workflow: one result, made by one job or by several in turn."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from gpuflow.io.result import Output, ResultStore
from gpuflow.io.source import Source

if TYPE_CHECKING:
    from gpuflow.runtime.api.job import Job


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

    def warn(self, message: str) -> None:
        """Record a warning in the result, and give it to the user."""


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
    """

    name: str
    uses_gpu = True
    source: Source

    @abstractmethod
    def parameters(self) -> dict[str, Any]:
        """As JSON data, all that decides the result besides the sources. Hash large values."""

    def other_sources(self) -> Mapping[str, Source]:
        """Further inputs, by name. Like `source`, they are protected and watched for changes."""
        return {}

    def cpu_seconds(self) -> float:
        """Roughly the time on one core. It decides whether a cluster repays its start."""
        return sum(job.cpu_seconds() for job in self.outline(lambda job: True))

    @abstractmethod
    def outline(self, fits: Callable[["Job"], bool]) -> Sequence["Job"]:
        """The stages as far as they can be foreseen, for ``--dry-run`` and an early refusal.

        These jobs are planned and never run, so `PENDING` can stand for an earlier one's store.
        """

    @abstractmethod
    def conduct(self, stages: Stages) -> None:
        """Run the stages. This is in the client, so it should touch only small arrays.

        It starts from the top when a run resumes. If it reads the input itself, a hash of what
        it read belongs in the parameters of the next stage.
        """


#: For `Workflow.outline`: the store of a stage that has not run.
PENDING = ResultStore("memory://pending")
