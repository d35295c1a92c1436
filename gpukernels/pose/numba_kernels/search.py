"""The CMA-style search. ``search.cu`` describes it, and does the same sums in the same order."""

import numpy as np
from numpy import uint64

from gpukernels._jit import lean_helper, lean_inline, lean_kernel
from gpukernels._simd import WIDTH
from gpukernels.device.arrays import HostArray
from gpukernels.pose.cameras import View
from gpukernels.pose.numba_kernels.raster import Canvas
from gpukernels.pose.numba_kernels.scoring import Bones, score_poses
from gpukernels.pose.records import Observed, Strategy
from gpukernels.pose.rig import Model

_SMALLEST_VARIANCE = 1e-12
_UNDERGROUND = 100.0
_HEIGHT = 11  # in a flat 3 x 4 matrix


@lean_kernel
def search(
    model: Model,
    view: View,
    cols: int,
    observed: Observed,
    strategy: Strategy,
    limits: HostArray,
    likeliest: HostArray,
    stiffness: HostArray,
    leaving: HostArray,
    covariance: HostArray,
    frame: int,
    key: uint64,
    best: HostArray,
    samples: HostArray,
    cost: HostArray,
    elite: HostArray,
    state: HostArray,
    bones: Bones,
    canvas: Canvas,
) -> tuple[float, float]:
    """Improve the pose `best` in place, and return its cost with the priors and without.

    The scratch is `covariance`, `samples` (population, P), `cost` (2, population), `elite`, and
    zeros in `state` (D + 2, D).
    """
    n = len(strategy.step)
    factor, mean, noise, objective = state[:n], state[n], state[n + 1], cost[1]
    for i in range(n):
        mean[i] = best[strategy.entry[i]]
    # Typed as Python's calls are, so that `score_poses` is compiled once.
    frames = np.int64(frame), np.int64(frame + 1)
    best_objective = best_cost = np.inf
    for generation in range(strategy.generations):
        _factorise(covariance, strategy.step, factor)
        for pair in range(strategy.population // 2):
            for i in range(n):
                noise[i] = _noise(key, generation, pair, i)
            _sample_pair(strategy.driver, limits, best, mean, factor, noise, samples, pair)
        # Eight at a time, while `bones` still holds their joints.
        for first in range(0, len(samples), WIDTH):
            some = samples[first : first + WIDTH]
            score_poses(model, view, cols, some, observed, frames, cost, first, bones, canvas)
            for lane in range(len(some)):
                price = _price(strategy, likeliest, stiffness, leaving, some, bones.world, lane)
                objective[first + lane] = cost[0, first + lane] + price
        _rank(objective, elite)
        if objective[elite[0]] < best_objective:
            best_objective, best_cost = objective[elite[0]], cost[0, elite[0]]
            for entry in range(len(best)):
                best[entry] = samples[elite[0], entry]
        _adapt(strategy, samples, elite, mean, covariance)
    return best_objective, best_cost


@lean_inline
def _price(
    strategy: Strategy,
    likeliest: HostArray,
    stiffness: HostArray,
    leaving: HostArray,
    samples: HostArray,
    world: HostArray,
    lane: int,
) -> float:
    price = 0.0
    for i in range(len(likeliest)):
        value, near = samples[lane, strategy.entry[i]], strategy.near[i]
        away, out = value - likeliest[i], value - strategy.home[i]
        price += stiffness[i] * away * away
        price += leaving[i] * out * out / (out * out + near * near)
    for joint in range(len(strategy.clearance)):
        height = np.float64(world[joint, _HEIGHT, lane])
        below = strategy.clearance[joint] - height
        if below > 0:
            sunk = _UNDERGROUND * (1 - height) if height < 0 else 0.0
            price += strategy.floor_weight * (below + sunk)
    return price


@lean_inline
def _noise(key: uint64, generation: int, pair: int, dimension: int) -> float:
    counter = uint64(generation << 40 | pair << 20 | dimension)
    mixed = key + counter * uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ mixed >> uint64(30)) * uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ mixed >> uint64(27)) * uint64(0x94D049BB133111EB)
    mixed ^= mixed >> uint64(31)
    summed = np.int64(0)
    for shift in (0, 16, 32, 48):
        summed += np.int64(mixed >> uint64(shift)) & 0xFFFF
    return float(summed - 2 * 0xFFFF) * (1.7320508075688772 / 65536)


@lean_helper
def _factorise(covariance: HostArray, step: HostArray, factor: HostArray) -> None:
    for j in range(len(step)):
        pivot = covariance[j, j]
        for k in range(j):
            pivot -= factor[j, k] * factor[j, k]
        root = np.sqrt(max(pivot, _SMALLEST_VARIANCE * step[j] * step[j]))
        for i in range(j, len(step)):
            rest = covariance[i, j]
            for k in range(j):
                rest -= factor[i, k] * factor[j, k]
            factor[i, j] = rest / root


@lean_helper
def _sample_pair(
    driver: HostArray,
    limits: HostArray,
    fixed: HostArray,
    mean: HostArray,
    factor: HostArray,
    noise: HostArray,
    samples: HostArray,
    pair: int,
) -> None:
    for entry in range(len(fixed)):
        i = driver[entry]
        if i < 0:
            samples[2 * pair, entry] = samples[2 * pair + 1, entry] = fixed[entry]
            continue
        offset = 0.0
        for k in range(i + 1):
            offset += factor[i, k] * noise[k]
        lower, upper = limits[i, 0], limits[i, 1]
        samples[2 * pair, entry] = min(max(mean[i] + offset, lower), upper)
        samples[2 * pair + 1, entry] = min(max(mean[i] - offset, lower), upper)


@lean_helper
def _rank(cost: HostArray, elite: HostArray) -> None:
    for sample in range(uint64(len(cost))):
        rank = 0
        for other in range(uint64(len(cost))):
            rank += (cost[other] < cost[sample]) | (
                (cost[other] == cost[sample]) & (other < sample)
            )
        if rank < len(elite):
            elite[rank] = sample


@lean_helper
def _adapt(
    strategy: Strategy, samples: HostArray, elite: HostArray, mean: HostArray, covariance: HostArray
) -> None:
    entry, weights, blend = strategy.entry, strategy.weights, strategy.blend
    for i in range(len(mean)):
        for j in range(i + 1):
            spread = 0.0
            for rank in range(len(elite)):
                sample = elite[rank]
                along_i, along_j = samples[sample, entry[i]], samples[sample, entry[j]]
                spread += weights[rank] * (along_i - mean[i]) * (along_j - mean[j])
            covariance[i, j] = (1 - blend) * covariance[i, j] + blend * spread
    for i in range(len(mean)):
        moved = 0.0
        for rank in range(len(elite)):
            moved += weights[rank] * samples[elite[rank], entry[i]]
        mean[i] = moved
