import numpy as np
import pytest

from gpukernels.regions import GpuFallbackWarning, Guide, Request, Session, cuda_sampling, sample
from gpukernels.regions.routing import Router, WorkClass
from tests.gpukernels.regions.reference import assert_matches_scipy, sample_by_pixel
from tests.gpukernels.regions.test_sampling import EXAMPLE, MASK, random_case


def counts(session, kind):
    return {route: use["count"] for route, use in session.report()[kind].items()}


def test_results_are_remembered_by_guide_mask_and_parameters(device):
    planes, requests = random_case(7)
    expected = [sample_by_pixel(*planes, request) for request in requests]
    guide = Guide(*planes)
    with Session(device) as session:
        assert session.sample(guide, requests + requests[:1]) == expected + expected[:1]
        assert counts(session, "sample") == {device: 2, "cache": 1}  # a batch for each by_label
        copies = [request._replace(runs=request.runs.tolist()) for request in requests]
        assert session.sample(guide, copies) == expected
        assert counts(session, "sample") == {device: 2, "cache": 7}

        changes = [{}, {"shift": (0, 1)}, {"ignore": 1}, {"require": 4}, {"runs": MASK[:1]}]
        variants = [Request(MASK)._replace(**change) for change in changes]
        for other in (guide, Guide(*EXAMPLE)):
            for variant in variants:
                assert session.sample(other, [variant]) == sample(other, [variant], device="cpu")
        assert counts(session, "sample")["cache"] == 7


def test_no_result_is_forgotten_within_a_stage():
    guide, requests = Guide(*EXAMPLE), [Request(MASK, (0, dx)) for dx in range(5)]
    with Session("cpu", max_results=2) as session:
        with session.stage():
            for request in requests * 2:
                session.sample(guide, [request])
            assert counts(session, "sample") == {"cpu": 5, "cache": 5}
        assert session.cached_results == 2
        assert len(session.sample(guide, requests)) == 5
        assert counts(session, "sample") == {"cpu": 6, "cache": 7}


@pytest.mark.cuda
def test_the_least_recently_used_guide_leaves_the_gpu(monkeypatch):
    uploads, upload = [], cuda_sampling.upload_guide
    monkeypatch.setattr(cuda_sampling, "upload_guide", lambda t: uploads.append(t) or upload(t))
    a, b, c = (Guide([[n]]) for n in range(3))
    large = Guide([np.arange(50)])
    with Session("gpu", max_guides=2, max_guide_bytes=large.nbytes - 1, max_results=0) as session:
        for guide in (a, b, a, c, a, large, large, b):
            assert session.sample(guide, [Request([(0, 0, 1)])])[0].winner == guide.palette[0]
        assert list(map(id, uploads)) == [id(guide.tables) for guide in (a, b, c, large, large, b)]
        assert session.resident_guides == 2
    assert session.resident_guides == session.cached_results == 0
    with pytest.raises(ValueError, match="closed"):
        session.sample(a, [])
    with Session("gpu", max_guide_bytes=2 * a.nbytes - 1) as session:
        for guide in (a, b):
            session.sample(guide, [Request(MASK)])
        assert session.resident_bytes == b.nbytes


class Stopwatch:
    """Routes work whose seconds are scripted."""

    def __init__(self):
        self.now = 0.0
        self.router = Router("auto", clock=lambda: self.now)

    def routes(self, sizes, gpu_seconds=1.0, traits=None):
        taken = []

        def work(route, seconds):
            taken.append(route)
            self.now += seconds

        self.router.run(
            lambda: WorkClass("label", sizes, traits),
            "label",
            lambda: work("cpu", 1.0),
            lambda: work("gpu", gpu_seconds),
            lambda ours, theirs: True,
        )
        return taken


@pytest.mark.cuda
def test_a_class_goes_to_the_gpu_only_if_that_measured_clearly_faster():
    watch = Stopwatch()
    assert watch.routes((10, 4), 0.85) == ["cpu", "gpu"] * 2  # the first pair compiles
    assert watch.routes((20, 4), 0.95) == ["cpu", "gpu"]
    assert (watch.routes((10, 4)), watch.routes((20, 4))) == (["gpu"], ["cpu"])
    for size in range(30, 36):
        assert watch.routes((size, 4)) == ["cpu", "gpu"]
    assert watch.routes((11, 4)) == watch.routes((10, 3)) == ["gpu"]
    assert watch.routes((12, 4)) == watch.routes((11, 5)) == watch.routes((21, 4)) == ["cpu"]
    assert watch.routes((11, 4), traits=True) == ["cpu"]
    assert watch.router.uses["label", "cpu"].seconds == pytest.approx(14)


@pytest.mark.cuda
def test_auto_compares_the_back_ends_on_real_work():
    mask = np.random.default_rng(0).random((6, 20)) < 0.5
    with Session() as session:
        assert_matches_scipy(session.label(mask), mask)
        assert session.label(np.stack([mask, ~mask])).labels.shape == (2, 6, 20)
        assert session.find_shifts(mask, mask, [(0, 0, 9, 6)], reach=2).scores.tolist() == [1]
        assert session.sample(Guide(*EXAMPLE), [Request(MASK, ignore=1)])[0].winner == 7
        assert session.fallback is None
        assert all(set(routes) == {"cpu", "gpu"} for routes in session.report().values())


@pytest.mark.emulator
@pytest.mark.parametrize("fault", ["error", "mismatch", "late error"])
def test_a_faulty_gpu_warns_once_and_changes_no_answer(monkeypatch, fault):
    from gpu_emulator import timeline

    planes, requests = random_case(11)
    guide, expected = Guide(*planes), [sample_by_pixel(*planes, each) for each in requests]
    with Session(max_results=0) as session:
        if fault == "late error":
            monkeypatch.setattr("gpukernels.regions.routing._GPU_MUST_TAKE_UNDER", np.inf)
            assert session.sample(guide, requests) == session.sample(guide, requests) == expected
        if fault == "mismatch":
            honest = cuda_sampling.sample_batch
            monkeypatch.setattr(cuda_sampling, "sample_batch", lambda *given: honest(*given) + 1)
        else:
            timeline.inject_error()
        with pytest.warns(GpuFallbackWarning, match="Finishing on the CPU") as caught:
            assert [session.sample(guide, requests) for _ in range(3)] == [expected] * 3
        assert len(caught) == 1
        assert session.fallback
        assert session.resident_guides == 0


@pytest.mark.emulator
def test_asking_for_the_gpu_never_falls_back():
    import cupy
    from gpu_emulator import timeline

    with Session("gpu") as session:
        timeline.inject_error()
        with pytest.raises(cupy.cuda.runtime.CUDARuntimeError):
            session.label(np.ones((2, 2)))
