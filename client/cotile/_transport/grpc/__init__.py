"""The gRPC transport. It is imported only when a client uses it."""
