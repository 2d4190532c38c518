"""This process's place among those that `accelerate launch` started, and its share of the machine."""

from .processes import Processes

__all__ = ["Processes"]
