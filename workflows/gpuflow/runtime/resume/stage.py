"""Where one job of a workflow keeps its output and its progress."""

import hashlib
import json

from gpuflow.io.passing_on import described
from gpuflow.io.paths import filesystem
from gpuflow.io.result import ResultStore, as_json
from gpuflow.io.root_metadata import arrays_in, listed_in
from gpuflow.runtime.api.job import Job
from gpuflow.runtime.resume.ledger import Ledger, Record


class Stage:
    """A job's place in an unfinished result. Creating this writes nothing.

    Its folder is named by all that decides the work and its division, the earlier stages
    included, so it never sees the records of a run that differed in any of that.
    """

    def __init__(
        self, job: Job, result: ResultStore, earlier: "Stage | None", *, scratch: bool = False
    ) -> None:
        self.outputs = [described(output, job.source) for output in job.outputs()]
        self._result, self._worth_keeping = result, job.worth_keeping
        self._scratch = scratch
        units = job.units()
        first = [job.load(group[:1], range(min(1, units.n_steps))) for group in units.groups[:1]]
        layout = (list(units.groups), units.n_steps, first)
        arrays = [(output.name, output.shape, output.chunks) for output in self.outputs]
        parameters = json.dumps(as_json(job.parameters()), sort_keys=True)
        text = repr((earlier and earlier.key, job.stage_name, parameters, layout, arrays))
        self.key: str = hashlib.sha256(text.encode()).hexdigest()[:16]
        folder = f"{result.progress}/{self.key}"
        self.ledger = Ledger(folder)
        self.store = ResultStore(f"{folder}/store" if scratch else result.location, folder)

    def records(self) -> list[Record]:
        """What earlier runs have left for this stage."""
        return self.ledger.records() if self._resumes() else []

    def begin(self) -> None:
        """Lay the stage's arrays out, unless there is work in them to resume."""
        if self._resumes():
            return
        self.ledger.clear()
        for claim in self._claims():
            system, path = filesystem(claim)
            system.makedirs(path.rpartition("/")[0], exist_ok=True)
            system.pipe_file(path, self.key.encode())
        if self._scratch:
            self.store.create({})
        self.store.add(self.outputs)
        self.ledger.open(worth_keeping=self._worth_keeping)

    def chunks_in_result(self) -> dict[str, tuple[int, ...]] | None:
        """How a finished result has chunked this stage's arrays, if the stage can write to them.

        An earlier release may have used smaller chunks.
        """
        found = {**listed_in(self._result.location), **arrays_in(self._result.location)}
        chunks = {}
        for output in self.outputs:
            if output.name not in found or tuple(found[output.name]["shape"]) != tuple(
                output.shape
            ):
                return None
            stored = tuple(found[output.name]["chunk_grid"]["configuration"]["chunk_shape"])
            sides = zip(output.chunks, stored, output.shape, strict=True)
            if any(ours % theirs and ours < length for ours, theirs, length in sides):
                return None
            chunks[output.name] = stored
        return None if self._scratch else chunks

    def _claims(self) -> list[str]:
        """Files that say which stage last laid out an array of the result.

        A run with less memory may fill the same array by another stage. Records of the first
        then describe chunks that are gone.
        """
        names = [] if self._scratch else [o.name for o in self.outputs if o.values is None]
        return [f"{self._result.progress}/claims/{name}" for name in names]

    def _is_laid_out(self) -> bool:
        # A plan cannot tell which stages are scratch ones, so either place will do.
        found = {**arrays_in(self.store.location), **arrays_in(self._result.location)}
        return all(output.name in found for output in self.outputs)

    def _resumes(self) -> bool:
        return (
            self.ledger.exists()
            and self._is_laid_out()
            and all(
                system.exists(path) and system.cat_file(path) == self.key.encode()
                for system, path in map(filesystem, self._claims())
            )
        )
