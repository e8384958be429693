"""The page of each kind of result."""

from __future__ import annotations

from graphcut.api.inspect import InspectResult
from graphcut.api.rewrite import RewriteResult
from graphcut.api.split import SplitResult
from graphcut.check.bisect_result import BisectResult
from graphcut.check.diff.result import DiffResult
from graphcut.check.results import Validation
from graphcut.report.page import Page
from graphcut.report.pages.checks import bisect_page, validate_page
from graphcut.report.pages.diff import diff_page
from graphcut.report.pages.inspect import inspect_page
from graphcut.report.pages.rewrite import rewrite_page
from graphcut.report.pages.split import split_page

AnyResult = BisectResult | InspectResult | DiffResult | RewriteResult | SplitResult | Validation


def page_of(result: AnyResult) -> Page:
    match result:
        case BisectResult():
            return bisect_page(result)
        case InspectResult():
            return inspect_page(result)
        case RewriteResult():
            return rewrite_page(result)
        case SplitResult():
            return split_page(result)
        case Validation():
            return validate_page(result)
        case DiffResult():
            return diff_page(result)
