"""The order of files, by the values of the numbers in their names.

One name cannot tell a minus sign from a hyphen, or a fraction from a second counter. The names
that differ from it only in their numbers can.
"""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal
from itertools import pairwise
from typing import Any, TypeAlias

#: Text and numbers in turn, with text at both ends.
Key: TypeAlias = list[Any]

_NUMBER = re.compile(r"([-+\u2212]*)(\d+(?:\.\d+)*)")
_DIGITS = re.compile(r"(\d+)")
_BEFORE_A_SIGN = ("", "/", "_", "=", "(", "[", " ", ",", "@")


def by_value(files: Sequence[str]) -> list[str]:
    """``f2`` before ``f10``, ``t_-3`` before ``t_1``, and ``z1.25`` before ``z1.5``."""
    return [file for _, file in sorted(zip(keys_of(files), files, strict=True))]


def by_digits(files: Sequence[str]) -> list[str]:
    """With every run of digits as a whole number of its own."""
    return sorted(files, key=lambda file: (_plain_key(file.casefold()), file))


def keys_of(files: Sequence[str]) -> list[Key]:
    """What each name is sorted by."""
    folder = os.path.commonprefix(list(files)).rfind("/") + 1  # noqa: RUF071
    pieces = [_NUMBER.split(file[folder:].casefold()) for file in files]
    series = defaultdict(list)
    for index, parts in enumerate(pieces):
        series[tuple(parts[::3])].append(index)
    keys: list[Key] = [[parts[0]] for parts in pieces]
    for texts, members in series.items():
        for slot, (before, after) in enumerate(pairwise(texts)):
            signs, numbers = ([pieces[at][3 * slot + k] for at in members] for k in (1, 2))
            # A dash straight after a number, as in a date, is like one after a letter.
            hyphens = _hyphens(before[-1:] or "0" * bool(slot), signs, numbers)
            is_decimal = _are_decimals(before, numbers)
            for at, sign, number in zip(members, signs, numbers, strict=True):
                key = keys[at]
                values = [Decimal(number)] if is_decimal else _plain_key(number)[1:-1]
                if len(sign) > hyphens and sign[-1] != "+":
                    values[0] = -values[0]
                key[-1] += sign[:hyphens]
                key += [*values, after]
    return keys


def _plain_key(text: str) -> Key:
    return [int(part) if at % 2 else part for at, part in enumerate(_DIGITS.split(text))]


def _hyphens(before: str, signs: list[str], numbers: list[str]) -> int:
    """How many of the marks before these numbers only separate them from the text."""
    spellings = set(signs)
    shared = min(len(sign.removesuffix("+")) for sign in spellings)
    if len(spellings) > 1 or not shared:
        return shared
    if signs[0].endswith("\u2212"):
        return shared - 1
    may_be_a_sign = shared > 1 or before in _BEFORE_A_SIGN
    return shared - 1 if may_be_a_sign and not _is_a_counter(before, numbers) else shared


def _is_a_counter(before: str, numbers: list[str]) -> bool:
    """As when a program has put -0001, -0002 and so on after a name that ends in a separator."""
    if not all(map(str.isdecimal, numbers)):
        return False
    values = sorted(set(map(int, numbers)))
    steps = [later - earlier for earlier, later in pairwise(values)]
    is_padded = any(number.startswith("0") for number in numbers)
    return (is_padded or before == " ") and 2 * steps.count(1) > len(steps)


def _are_decimals(before: str, numbers: list[str]) -> bool:
    """Not if they are dates or versions, or the part after the point counts 9, 10, 11."""
    dots = {number.count(".") for number in numbers}
    if max(dots) != 1 or re.search(r"(?<![a-z])(v|ver|version)[_ ]?$", before):
        return False
    pairs = {number.partition(".")[::2] for number in numbers if "." in number}
    # Decimals have a fixed number of places or the fewest, so 1.10 is not found beside 1.1 or 1.9.
    return not any(
        (whole, rest[:-1]) in pairs or (whole, str(int(rest) - 1)) in pairs
        for whole, rest in pairs
        if re.fullmatch("10+", rest)
    )


def numbering_gaps(files: Sequence[str]) -> list[str]:
    """What is missing from sorted files that differ in one whole number, mostly by one step."""
    keys = keys_of([file.rpartition("/")[2] for file in files])
    if len(set(map(len, keys))) != 1:
        return []
    varying = [column for column in zip(*keys, strict=True) if len(set(column)) > 1]
    if len(varying) != 1 or not all(isinstance(value, int) for value in varying[0]):
        return []
    pairs = list(pairwise(varying[0]))
    steps = [after - before for before, after in pairs]
    step = min(steps)
    # Numbers such as times or temperatures go by uneven steps.
    if step < 1 or 2 * steps.count(step) < len(steps) or any(each % step for each in steps):
        return []
    ends = [(before + step, after - step) for before, after in pairs if after - before > step]
    return [str(first) if first == last else f"{first} to {last}" for first, last in ends]
