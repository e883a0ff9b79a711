"""Reads the requests of clients and the commands of the front, and turns them into tasks."""
