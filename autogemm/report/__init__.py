"""The HTML report: one page that needs no script and no network."""

from autogemm.report.page import render
from autogemm.report.summary import summarise

__all__ = ["render", "summarise"]
