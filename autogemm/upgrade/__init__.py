"""What a move from one version of CUTLASS to another would break or slow down."""

from autogemm.upgrade.check import check_upgrade
from autogemm.upgrade.report import Finding, Report

__all__ = ["Finding", "Report", "check_upgrade"]
