"""Compile jobs: disposable processes that parse and compile what clients send."""
