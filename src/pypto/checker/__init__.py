"""Finds the faults in a kernel that are silent on an NPU, and what Ascend would refuse to compile."""

from pypto.checker import switch
from pypto.checker.findings import Finding, Kind
from pypto.checker.limits import Limits
from pypto.checker.rebinding import ParameterNames, lost_output, rebound_outputs, unwritten_results
from pypto.checker.running import check_backward, check_run
