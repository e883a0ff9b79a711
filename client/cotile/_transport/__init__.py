"""Carries requests to the daemon and replies back, and reconnects when either end is lost."""
