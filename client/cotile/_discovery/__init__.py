"""Finds the daemon that a client's options ask for, and starts the user's own if none runs."""
