"""Users' own functions."""

import subprocess
import sys

import numpy as np
import pytest

import gpuflow
from gpuflow.runtime.api.user_code import code_digest
from gpukernels.device.arrays import is_device_array, to_host
from tests.gpuflow.helpers import flip_a_bit, random_frames, write_zarr

FRAMES = random_frames((37, 4, 5))
NOISE = np.random.default_rng(0).lognormal(0, 6, (37, 4, 5)).astype("float32")


def values(array):
    return array.compute(scheduler="sync").values


def test_a_map_stores_each_array_with_named_dimensions(tmp_path, threaded_cluster):
    def measure(frames):
        return {"same": frames, "peak": frames.max(axis=(1, 2)), "profile": frames.sum(axis=1)}

    with threaded_cluster(2) as client:
        result = gpuflow.map_frames(
            FRAMES, tmp_path / "out", measure, block_frames=5, client=client
        )

    for name, expected in measure(FRAMES).items():
        np.testing.assert_array_equal(values(result[name]), expected, strict=True)
    assert result.same.dims == ("frame", "row", "col")
    assert result.profile.dims == ("frame", "profile_axis0")


def test_a_function_gets_the_arrays_of_its_device(tmp_path, device):
    def flip(frames):
        assert is_device_array(frames) == (device == "gpu")
        return {"same": frames, "flipped": to_host(frames)[:, ::-1]}

    result = gpuflow.map_frames(FRAMES, tmp_path / "out", flip, device=device)
    np.testing.assert_array_equal(values(result.same), FRAMES)
    np.testing.assert_array_equal(values(result.flipped), FRAMES[:, ::-1])


def test_a_reduction_combines_each_array_in_order(tmp_path, threaded_cluster):
    def look(frames):
        return {"total": frames.sum(dtype="int64"), "top": frames.max(axis=0), "last": frames[-1]}

    combine = {"total": np.add, "top": np.maximum, "last": lambda earlier, later: later}
    with threaded_cluster(3) as client:
        result = gpuflow.reduce_frames(FRAMES, tmp_path / "out", look, combine, client=client)
    for name, expected in look(FRAMES).items():
        np.testing.assert_array_equal(values(result[name]), expected)


def test_float_sums_have_the_same_bits_on_any_workers_and_after_a_fault(tmp_path, threaded_cluster):
    store = write_zarr(tmp_path / "in.zarr", NOISE, (1, 4, 5))

    def total(name, **options):
        result = gpuflow.reduce_frames(store, tmp_path / name, lambda f: f.sum(axis=0), **options)
        return values(result.result), result.units_reused

    alone, _ = total("alone")
    np.testing.assert_allclose(alone, NOISE.sum(axis=0, dtype="float64"), rtol=4e-7)  # 6 levels
    assert not np.array_equal(alone, NOISE.sum(axis=0))  # so the order does matter for this data
    chunk = store / "c/21/0/0"
    good = chunk.read_bytes()
    flip_a_bit(chunk, at=0)
    with pytest.raises(gpuflow.DamagedDataError):
        total("resumed")
    chunk.write_bytes(good)
    with threaded_cluster(3) as client:
        (fresh, _), (resumed, reused) = (
            total("fresh", client=client),
            total("resumed", client=client),
        )
    assert alone.tobytes() == fresh.tobytes() == resumed.tobytes()
    assert reused == 1 + 21


@pytest.mark.parametrize(
    ("job", "arguments", "message"),
    [
        (gpuflow.map_frames, [lambda f: f.sum(axis=0)], "an entry for each frame"),
        (gpuflow.map_frames, [lambda f: None], "return numbers"),
        (gpuflow.map_frames, [lambda f: {"../up": f}], "cannot name an array"),
        (gpuflow.map_frames, ["mean"], "must be callable"),
        (gpuflow.reduce_frames, [lambda f: f, None], "must be callable"),
        (gpuflow.reduce_frames, [lambda f: {}], "at least one array"),
        (gpuflow.map_frames, [lambda f: np.ma.masked_less(f, 5)], "lose its mask"),
        (gpuflow.reduce_frames, [lambda f: f], "the same for every block"),
        (gpuflow.reduce_frames, [lambda f: f[0], {"other": np.add}], "one function for each name"),
    ],
)
def test_a_wrong_function_is_named(tmp_path, job, arguments, message):
    with pytest.raises(gpuflow.InputError, match=message):
        job(FRAMES, tmp_path / "out", *arguments, block_frames=5)


def test_combining_in_place_is_refused(tmp_path):
    with pytest.raises(ValueError, match="read-only"):
        gpuflow.reduce_frames(FRAMES, tmp_path / "out", np.sum, lambda a, b: np.add(a, b, out=a))


def test_a_changed_function_is_never_given_the_old_result(tmp_path):
    def scaled(factor):
        return lambda frames: frames * factor

    first = gpuflow.map_frames(FRAMES, tmp_path / "out", scaled(2))
    assert gpuflow.map_frames(FRAMES, tmp_path / "out", scaled(2)).finished == first.finished
    with pytest.raises(gpuflow.ResultConflictError, match="other parameters"):
        gpuflow.map_frames(FRAMES, tmp_path / "out", scaled(3))


SCRIPT = """
import numpy as np
DARK = np.arange(6.0)
class Gain:
    def __init__(self, gain): self.gain = gain
    def __call__(self, x): return x / self.gain
GAIN = Gain(4)
def helper(x, floor=0): return np.maximum(x, floor) if x.ndim in {2, 3} else helper(x[0])
def function(frames): return [GAIN(helper(f - DARK)) for f in frames]
"""


def digest_of(script):
    namespace = {"__name__": "__main__"}
    exec(script, namespace)
    return code_digest(namespace["function"])


@pytest.mark.parametrize(
    "edit",
    [("6.0", "7.0"), ("x / self", "x * self"), ("(4)", "(5)"), ("=0", "=1"), ("maxi", "mini")],
)
def test_the_digest_follows_what_a_function_refers_to(edit):
    assert digest_of(SCRIPT.replace(*edit)) != digest_of(SCRIPT)


def test_the_digest_is_the_same_on_other_lines_and_in_another_process():
    printing = "from gpuflow.runtime.api.user_code import code_digest; print(code_digest(function))"
    other = subprocess.check_output([sys.executable, "-c", f"\n\n{SCRIPT}{printing}"], text=True)
    assert other.strip() == digest_of(SCRIPT)


@pytest.mark.parametrize(
    "script",
    [
        "class A: k = 5\ndef function(): return A.k",
        "class A:\n def k(self): return 5\nclass B(A): pass\nfunction = B()",
        "class A:\n @staticmethod\n def k(): return 5\nfunction = A()",
        "class A:\n @classmethod\n def k(cls): return 5\nfunction = A()",
        "class A:\n @property\n def k(self): return 5\nfunction = A()",
        "import dataclasses as d\n@d.dataclass(slots=True)\nclass A: k: int\nfunction = A(5)",
        "import enum\nclass A(enum.Enum): K = 5\ndef function(): return A.K",
        "import numpy as np\nfunction = np.ma.masked_less(np.arange(9), 5).sum",
    ],
)
def test_the_digest_follows_classes_and_masks(script):
    assert digest_of(script) == digest_of(f"\n{script}") != digest_of(script.replace("5", "6"))


@pytest.mark.parametrize(
    "script",
    [
        "def function():\n from lab.steps import plain\n return plain()",
        "import lab.steps\ndef function(): return lab.steps.plain()",
        "from lab.steps import cached as function",
        "from lab.steps import vectorised as function",
    ],
)
def test_the_digest_follows_the_users_modules(tmp_path, monkeypatch, script):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "lab").mkdir()
    digests = []
    for value in ("5", "5", "500"):
        (tmp_path / "lab/steps.py").write_text(
            f"import functools, numpy\ndef plain(): return {value}\n"
            "@functools.cache\ndef cached(): return plain()\nvectorised = numpy.vectorize(plain)"
        )
        digests.append(digest_of(script))
        for name in ("lab", "lab.steps"):
            sys.modules.pop(name, None)
    assert digests[0] == digests[1] != digests[2]


def test_the_digest_ignores_a_global_named_like_an_attribute_and_the_order_of_sets():
    script = "def function(block): return block.mean()"
    assert digest_of(script) == digest_of(f"{script}\nmean = 3")
    assert list(frozenset([0, 8])) != list(frozenset([8, 0]))
    assert code_digest(frozenset([0, 8])) == code_digest(frozenset([8, 0]))


def test_numpy_numbers_are_options_and_a_block_may_exceed_the_stack(tmp_path):
    options = {"block_frames": np.int64(10**12), "memory_limit": np.int64(2**31)}
    result = gpuflow.map_frames(FRAMES, tmp_path / "out", np.negative, **options)
    np.testing.assert_array_equal(values(result.result), -FRAMES)
