"""This process's place among those that `accelerate launch` started, and its share of the machine."""

from .cores import local_processes, share_of_cores, use_every_core
from .processes import Processes, leave_group

__all__ = ["Processes", "leave_group", "local_processes", "share_of_cores", "use_every_core"]
