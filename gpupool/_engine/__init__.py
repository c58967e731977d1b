"""Running tasks: a scheduler with no I/O, the driver that feeds it events, and the worker's loop."""
