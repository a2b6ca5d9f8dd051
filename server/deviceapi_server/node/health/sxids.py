"""How grave an NVSwitch's error is, and whether it is confined to one link.

The codes are those of the switch driver in NVIDIA's open kernel modules, and of the Fabric Manager's user guide.
"""

from deviceapi_server.driver.kernel_log import Report

# The switch turns itself off, although the driver does not mark the line as fatal.
_THERMAL_SHUTDOWN = 10006
# The lines of these name a link, but the whole switch has failed.
_OF_THE_WHOLE_SWITCH = {12020, 22003, 22010, 22011, *range(23001, 23018)}

PROCESSOR_FAILURES = {26001, 26002, 26006, 26007, 26008}
"""The switch's service processor has not started, or has stopped. Links that are up go on working."""


def is_fatal(report: Report) -> bool:
    return bool(report.is_fatal) or report.code == _THERMAL_SHUTDOWN


def is_of_one_link(report: Report) -> bool:
    return report.names_a_link and report.code not in _OF_THE_WHOLE_SWITCH
