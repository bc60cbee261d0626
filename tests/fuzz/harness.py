"""Running a property in both tiers, and calling a parser under watch."""

import os
import time
import tracemalloc

import hypothesis
import pytest

import qsbx

LONG_FACTOR = 7
MAX_MEMORY = 32 << 20  # No input here has more than a few hundred KiB.
MAX_MESSAGE = 4000
MAX_CPU_SECONDS = 10  # Thousands of times the usual. Only work that blows up takes this.

REFUSED = object()


def fuzz(examples, *strategies):
    """Make a test of a property. Both tiers are repeatable; $QSBX_FUZZ_SEED picks other inputs."""

    def decorate(check):
        @pytest.mark.parametrize(
            "factor", [1, pytest.param(LONG_FACTOR, marks=pytest.mark.slow)], ids=["quick", "long"]
        )
        def test(factor):
            settings = hypothesis.settings(
                max_examples=examples * factor,
                suppress_health_check=[hypothesis.HealthCheck.too_slow],
            )
            seed = hypothesis.seed(f"{os.environ.get('QSBX_FUZZ_SEED', '')} {factor}")
            seed(settings(hypothesis.given(*strategies)(check)))()

        return test

    return decorate


def attempt(error, parse, *args, memory=MAX_MEMORY):
    """Return what `parse` gives, or REFUSED if it raises `error` with a message fit to show."""
    began = time.thread_time()
    tracemalloc.start()
    try:
        return parse(*args)
    except error as refusal:
        assert 0 < len(str(refusal)) < MAX_MESSAGE
        if isinstance(refusal, qsbx.Error):
            assert_harmless(str(refusal))
        return REFUSED
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < memory
        assert time.thread_time() - began < MAX_CPU_SECONDS


def assert_harmless(text):
    assert text.replace("\n", "").replace("\t", "").isprintable()
