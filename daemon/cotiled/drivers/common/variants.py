"""What the front, the compile job and the worker agree on about the variants of selective batching."""

#: The numbers of requests that variants are made for.
SIZES = (2, 4, 8)
#: Raise it when the rewrite changes what it writes.
VERSION = 5
CANNOT_SHARE = "a variant of it could not share its weights on this device"


def batched_name(name: str, request: int) -> str:
    """What a variant calls an input or an output of one of its requests."""
    return f"{request}:{name}"
