"""Decides when a task runs, and on which thread."""
