"""The X-ray lines of elements and sources, in keV."""

from typing import NamedTuple

# K-alpha 1, K-alpha 2 and K-beta 1. The doublets' splittings are those of XrayDB.
_K_LINES = {
    "K": (3.314, 3.311, 3.590),
    "Ca": (3.692, 3.689, 4.013),
    "Ti": (4.511, 4.505, 4.932),
    "V": (4.952, 4.944, 5.427),
    "Cr": (5.415, 5.405, 5.947),
    "Mn": (5.899, 5.888, 6.490),
    "Fe": (6.404, 6.391, 7.058),
    "Co": (6.930, 6.915, 7.649),
    "Ni": (7.478, 7.461, 8.265),
    "Cu": (8.048, 8.028, 8.905),
    "Zn": (8.639, 8.616, 9.572),
    "Ga": (9.252, 9.225, 10.264),
    "Ge": (9.886, 9.855, 10.982),
    "Se": (11.222, 11.182, 12.496),
    "Br": (11.924, 11.878, 13.291),
    "Rb": (13.395, 13.335, 14.961),
    "Sr": (14.165, 14.098, 15.836),
    "Y": (14.958, 14.882, 16.738),
    "Zr": (15.775, 15.691, 17.668),
    "Nb": (16.615, 16.521, 18.623),
    "Mo": (17.479, 17.374, 19.608),
    "Rh": (20.216, 20.074, 22.724),
    "Pd": (21.177, 21.020, 23.819),
    "Ag": (22.163, 21.990, 24.942),
    "Cd": (23.174, 22.985, 26.096),
    "In": (24.210, 24.002, 27.276),
    "Sn": (25.271, 25.044, 28.486),
}
# Wide enough for the mean of K-alpha 1 and 2, and for a rounded value.
_RECOGNISED_WITHIN = 0.004


class Lines(NamedTuple):
    """A main line, and the K-beta line beside it if there is one."""

    energy: float
    second: float | None
    #: False if a sensor may see other lines of the source more strongly.
    is_strongest: bool = True


# A sensor does not resolve the doublet, whose first line is twice as strong as its second.
SOURCES = {
    name: Lines(round((2 * first + second) / 3, 4), beta)
    for name, (first, second, beta) in _K_LINES.items()
}
SOURCES |= {"Fe55": SOURCES["Mn"], "Cd109": SOURCES["Ag"], "Am241": Lines(59.541, None, False)}


def lines_of(name: str) -> Lines:
    """For an element or a source, written as Cu, Fe55, Fe-55 or 55Fe."""
    letters, digits = ("".join(filter(kind, str(name))) for kind in (str.isalpha, str.isdigit))
    if (found := SOURCES.get(letters.capitalize() + digits)) is None:
        raise ValueError(f"No lines are known for {name!r}; give one of {', '.join(SOURCES)}.")
    return found


def second_ratio(energy: float) -> float | None:
    """K-beta over K-alpha, if `energy` is an element's K-alpha."""
    for alpha, _, beta in _K_LINES.values():
        if abs(energy / alpha - 1) < _RECOGNISED_WITHIN:
            return beta / alpha
    return None
