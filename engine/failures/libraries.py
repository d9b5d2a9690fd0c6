"""Names the libraries that are at odds, from an error's message and its innermost frames."""

import re

_INSTALLED = re.compile(r"(?:site|dist)-packages[/\\]+(\w{1,60})")
_ABSENT_MODULE = re.compile(r"No module named '?(\w{1,60})(\.\w)?")
_PROVIDER = re.compile(
    r"cannot import name '\w+' from (?:partially initialized module )?'(\w+)|module '(\w+)\S* has no"
)
_COMPILED = re.compile(r"(\w{1,60})(?:\.[\w-]{1,60})?\.(?:so|pyd)\b[.\d]{0,20}: undefined symbol")


def explain_libraries(message: str, frames: str) -> str:
    """What to change, or nothing if neither text names a library."""
    callers = _INSTALLED.findall(frames)
    if compiled := _COMPILED.search(message):
        name = next(iter(_INSTALLED.findall(message) or callers[-1:]), compiled[1])
        return (
            f"{name} was compiled against other versions of torch or CUDA than those installed. Reinstall it from a "
            "wheel made for these versions, or build it here (pip's --no-build-isolation --no-cache-dir)."
        )
    absent = _ABSENT_MODULE.search(message)
    if absent and not absent[2]:
        return (
            f"This Python has no {absent[1]}. Install the package that provides it with `python -m pip`, and check "
            "that the launcher belongs to the same environment."
        )
    found = absent or _PROVIDER.search(message)
    provider = next(filter(None, found.groups())) if found else None
    caller = next((name for name in reversed(callers) if name != provider), None)
    if provider and caller:
        odds = f"The installed {caller} and {provider} were not released for each other"
    elif provider:
        odds = f"The installed {provider} is not the version that the code was written for"
    elif caller:
        odds = f"The installed {caller} probably expects another version of a library that it uses"
    else:
        return ""
    return f"{odds}. Upgrade whichever is older, or install the versions that the project pins; `pip check` helps."
