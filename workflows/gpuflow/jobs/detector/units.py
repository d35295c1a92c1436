"""The unit of a signal, from the one that its gain states."""

import re

from gpuflow.errors import InputError

KEV = "keV"
KEV_PER_UNIT = {"eV": 1e-3, KEV: 1.0, "MeV": 1e3}
_SPELLINGS = {"ev": "eV", "kev": KEV}
_RAW_UNITS = {"adu", "adus", "adc", "dn", "lsb", "count", "counts"}
_RATIO = re.compile(r"(.+?)\s*(?:/|\sper\s)\s*(.+)|(\S+)[\s.*]+(\S+?)(?:\^|\*\*)?-1")


def signal_unit(gain_unit: str | None, subject: str) -> str | None:
    """That of ADU over the gain: keV if the gain states none, and None if it states no ratio."""
    if not (stated := (gain_unit or "").strip()):
        return KEV
    if not (ratio := _RATIO.fullmatch(stated)):
        return None
    above, below = filter(None, ratio.groups())
    if below.casefold() in _RAW_UNITS and above.casefold() not in _RAW_UNITS:
        raise InputError(
            f"{subject} is in {stated}, but samples are divided by the gain; give its reciprocal, "
            f"in {below}/{above}."
        )
    return _SPELLINGS.get(below.casefold(), below)
