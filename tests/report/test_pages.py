"""What a page says, without a browser."""

from dataclasses import replace

from helpers import DEMO

import graphcut
from graphcut.report.pages import page_of


def test_a_missed_budget_is_not_called_met():
    result = graphcut.recompute(DEMO, budget="1GiB")
    assert "is within the budget" in page_of(result).finding
    missed = replace(result, recomputed=replace(result.recomputed, budget=1, within_budget=False))
    assert "is over the budget of 1 B" in page_of(missed).finding
