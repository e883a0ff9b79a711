"""What the front, the compile job and the worker agree on about the variants of selective batching."""

#: The numbers of requests that variants are made for.
SIZES = (2, 4, 8)
#: Raise it when the rewrite changes what it writes.
VERSION = 6
#: A variant's last output. Unless it is [0], a request had no rows or took another branch, and the results are wrong.
FAULTS = "faults"
CANNOT_SHARE = "a variant of it could not share its weights on this device"


def batched_name(name: str, request: int) -> str:
    """What a variant calls an input or an output of one of its requests."""
    return f"{request}:{name}"
