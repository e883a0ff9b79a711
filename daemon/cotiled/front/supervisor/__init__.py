"""Starts, watches and replaces the front's child processes, and knows the devices that they serve."""
