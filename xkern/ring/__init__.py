"""Layouts, the schedule as data, and the driver that walks it."""
