"""Layouts, the schedule as data, and the passes that walk it."""
