"""The most bytes that each step of painting holds, by purpose.

An inked pixel takes up to ten times as much as a blank one. These figures are for line art, of
which at most a quarter is ink.
"""

from gpukernels.paint import motion
from gpukernels.paint.pairing import N_CANDIDATES

# For each pixel. A noisy key is the worst, since it has a run for each.
_READING_A_KEY = 120
_KEPT_SHEET = 44
_COMPARING = 30
_RENDERING = 80
_ON_THE_GPU = 40
# For each pixel of a view, since drawings are scaled to one size for the flow.
_OPTICAL_FLOW, _OPTICAL_FLOW_ON_THE_GPU = 160, 200
_CUES_OF_A_PAIR = 300
# For each region: float64s kept for all drawings of a cut, and bytes for the one being matched.
_MOST_GUIDES, _NUMBERS_IN_A_GRAPH = 8, 100
_MATCHING, _MATCHING_A_COLOUR = 20_000, 1100


def memory_to_read(n_pixels: int) -> dict[str, int]:
    """For `read_ink`, `find_territories` and `read_key`."""
    return {"regions and a key": _READING_A_KEY * n_pixels}


def memory_to_pair(n_pixels: int, n_regions: int, n_sheets: int) -> dict[str, int]:
    """For `pair_up`, while `n_sheets` that it has been given are kept."""
    return {
        "sheets": (n_sheets * _KEPT_SHEET + _COMPARING) * n_pixels,
        "optical flow": _OPTICAL_FLOW * motion.VIEW_PIXELS**2,
        "pairs of regions": _CUES_OF_A_PAIR * n_regions**2,
    }


def memory_to_colour(n_drawings: int, n_regions: int, n_colours: int) -> dict[str, int]:
    """For `colour_cut`."""
    numbers = n_colours + _MOST_GUIDES * N_CANDIDATES + _NUMBERS_IN_A_GRAPH
    return {
        "beliefs": 8 * numbers * n_drawings * n_regions,
        "matches": (_MATCHING + _MATCHING_A_COLOUR * n_colours) * n_regions,
    }


def memory_to_render(n_pixels: int) -> dict[str, int]:
    """For `read_ink` and `render`."""
    return {"a cel": _RENDERING * n_pixels}


def memory_on_gpu(n_pixels: int) -> dict[str, int]:
    """For reading or pairing in a session that keeps no guides. The other steps use no GPU."""
    return {
        "masks, labels and guides": _ON_THE_GPU * n_pixels,
        "optical flow": _OPTICAL_FLOW_ON_THE_GPU * motion.VIEW_PIXELS**2,
    }
