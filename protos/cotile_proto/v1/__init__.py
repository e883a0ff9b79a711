"""Version 1 of the protocol: the .proto files and their generated code."""
