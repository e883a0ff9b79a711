"""What each client and each user holds on the tile, against the limits."""

from collections.abc import Callable
from typing import Literal, get_args

from cotile_proto.errors import LimitExceeded
from cotile_proto.text import format_size
from cotiled.config.settings import LiveSettings

Resource = Literal["memory", "queued", "handles"]

_WAY_OUT = {
    "memory": "free some buffers",
    "queued": "wait for earlier requests",
    "handles": "free some buffers, or close some queues or models",
}


#: Gives up a little of the memory that a client holds only for speed. Returns False if there is none.
Reclaimer = Callable[[], bool]


class Totals(dict[Resource, int]):
    """What a client or a user holds, by resource."""

    def __init__(self) -> None:
        super().__init__(dict.fromkeys(get_args(Resource), 0))
        self.reclaimers: dict[Reclaimer, None] = {}

    def reclaim(self) -> bool:
        return any(reclaimer() for reclaimer in self.reclaimers)


class Quota:
    """One client's usage. `user` is the usage of all that user's clients, and outlasts them."""

    def __init__(self, client: int, user: Totals, settings: LiveSettings) -> None:
        self.client, self._settings = client, settings
        self._scopes = (("client", Totals()), ("user", user))
        #: Memory, by kind, for status.
        self.allocated = self.held_back = self.shared = self.unread = 0

    def take(self, resource: Resource, amount: int = 1) -> None:
        for scope, held in self._scopes:
            while held[resource] + amount > (limit := getattr(self._settings.now, f"max_{scope}_{resource}")):
                if resource != "queued" and amount <= limit and held.reclaim():
                    continue
                show = format_size if resource == "memory" else str
                raise LimitExceeded(
                    f"this {scope} holds {show(held[resource])} and asks for {show(amount)} more, past "
                    f"max_{scope}_{resource} ({show(limit)}); {_WAY_OUT[resource]}, or raise the limit"
                )
        self.give(resource, -amount)

    def give(self, resource: Resource, amount: int = 1) -> None:
        for _, held in self._scopes:
            held[resource] -= amount

    def offer(self, reclaimer: Reclaimer) -> None:
        """Has `reclaimer` asked before a limit of this client or of its user refuses anything."""
        for _, held in self._scopes:
            held.reclaimers[reclaimer] = None

    def withdraw(self, reclaimer: Reclaimer) -> None:
        for _, held in self._scopes:
            held.reclaimers.pop(reclaimer, None)

    def take_memory(self, size: int, handles: int = 1) -> None:
        """Takes memory and the handles to it, both or neither."""
        self.take("handles", handles)
        try:
            self.take("memory", size)
        except LimitExceeded:
            self.give("handles", handles)
            raise

    def give_memory(self, size: int, handles: int = 1) -> None:
        self.give("handles", handles)
        self.give("memory", size)
