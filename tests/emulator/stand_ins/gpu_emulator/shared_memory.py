"""Rewrite `__shared__` declarations into requests to the scheduler, keeping line numbers."""

import re

from gpu_emulator.machine import EmulatorError

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_DECLARATION = re.compile(r"(?:\b(?:extern|static|volatile)\s+)*\b__shared__\b[^;]*;")
_DROPPED = re.compile(
    r"\b(?:extern|static|__shared__)\b|\b(?:__align__|alignas)\((?:\(.*?\)|.)*?\)"
)
_NAME = re.compile(r"(\w+)(?=\s*(?:\[[^\]]*\]\s*)*(?:;|,(?![^<\[]*[>\]])))")


def rewrite(source):
    return _DECLARATION.sub(_request, _COMMENT.sub(lambda c: " " + _newlines(c[0]), source))


def _request(found):
    before = found.string[: found.start()]
    if before.count("{") == before.count("}"):
        raise EmulatorError("declare __shared__ memory inside a function")
    plain = _DROPPED.sub("", found[0])
    text = "typedef " + _NAME.sub(r"\1_type", plain)
    for name in _NAME.findall(plain):
        if "extern" in found[0].split():
            text += f" auto* const {name} = (std::decay_t<{name}_type>)emu_dynamic_shared();"
        else:
            memory = f"emu_static_shared(__COUNTER__, sizeof({name}_type))"
            text += f" auto& {name} = *({name}_type*){memory};"
    return text


def _newlines(text):
    return "\n" * text.count("\n")
