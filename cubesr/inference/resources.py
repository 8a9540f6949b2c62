"""Moved to ``cubesr.resources``."""

from cubesr.resources import call_on, choose_device, limit_threads

__all__ = ["call_on", "choose_device", "limit_threads"]
