"""What `install` leaves for the launcher, so that it need not import it."""

from __future__ import annotations

from collections.abc import Callable

start_hooks: list[Callable[[], object]] = []
"""Called in every child before any of the user's code."""
