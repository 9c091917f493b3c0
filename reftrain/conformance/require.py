import pytest

from reftrain.checks.verdict import Verdict


def require(verdict: Verdict) -> None:
    """Fail with the verdict's own words, rather than with a dump of two records."""
    if not verdict.passed:
        pytest.fail(str(verdict), pytrace=False)
