"""Takes a model from a client's files to an instance in a worker, and gives out handles to it."""
