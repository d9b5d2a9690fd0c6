"""What an out-of-memory message says about the request."""

import re

SIZE = r"(\d{1,18}(?:\.\d{1,6})?) ?(bytes|[KMGT]iB|[KMG]B)"
REQUEST = re.compile(rf"(?:to allocate|allocation of|invalid buffer size:) {SIZE}", re.IGNORECASE)
CAPACITY = re.compile(rf"(?:total capaci?ty of|max allowed:) {SIZE}|{SIZE} total capacity")
FREE = re.compile(rf"{SIZE} (?:is )?free")
_DETAILS = {"capacity": CAPACITY, "allowed": re.compile(rf"{SIZE} allowed"), "free": FREE}
_SOURCE = re.compile(r"\w+(?: backend)? out of memory|DefaultCPUAllocator", re.IGNORECASE)


def describe_allocation(message: str) -> str | None:
    """The request and the capacity, without the paragraph of advice that surrounds them."""
    request = REQUEST.search(message)
    if not request:
        return None
    source = _SOURCE.search(message)
    facts = [f"tried to allocate {request[1]} {request[2]}"]
    for name, pattern in _DETAILS.items():
        if found := pattern.search(message):
            facts.append(f"{' '.join(filter(None, found.groups()))} {name}")
    return f"{source[0] if source else 'Out of memory'}: {', '.join(facts)}."
