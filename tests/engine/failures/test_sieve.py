import re

from hypothesis import given, settings
from hypothesis import strategies as st

from engine.failures.messages import SIGNATURES
from engine.failures.sieve import sieve

SIGNATURE_SIEVE = sieve(signature.pattern for signature in SIGNATURES)
PATTERNS = st.recursive(
    st.sampled_from(["a", "ab", "Bc", r"\d", "[ac]", "[^a]", r"\b", r"\.", "(?!b)"]),
    lambda inner: st.builds(
        str.format, st.sampled_from(["{}{}", "(?:{}|{})", "({})?{}", "(?:{}){{2}}{}"]), inner, inner
    ),
    max_leaves=6,
).map(re.compile)


@given(st.lists(PATTERNS, min_size=1, max_size=3), st.lists(st.text("abBc1. ", max_size=10), min_size=5))
def test_a_sieve_passes_every_line_that_a_pattern_matches(patterns, lines):
    passes = sieve(patterns)
    for line in lines:
        assert passes.search(line.lower()) or not any(pattern.search(line) for pattern in patterns)


@settings(max_examples=50)
@given(
    st.sampled_from(SIGNATURES).flatmap(lambda row: st.from_regex(row.pattern, alphabet=st.characters(codec="ascii")))
)
def test_no_signature_is_lost(line):
    assert SIGNATURE_SIEVE.search(line.lower())


def test_an_ordinary_line_is_ruled_out():
    assert not SIGNATURE_SIEVE.search("10:00:11 info worker 3 fetched shard 12 from the cache in 0.1 s")
