"""This process's device, its share of the cores, and its exchanges with the other processes."""

from .cores import cpu_capabilities, local_processes, share_of_cores, use_every_core
from .processes import Processes, leave_group
from .transfers import Arriving, to_device

__all__ = [
    "Arriving",
    "Processes",
    "cpu_capabilities",
    "leave_group",
    "local_processes",
    "share_of_cores",
    "to_device",
    "use_every_core",
]
