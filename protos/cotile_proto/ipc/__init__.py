"""Packets and shared memory between processes on one host."""
