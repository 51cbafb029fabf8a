"""One process's view of the shards: calls to them, and what their answers have shown."""

import itertools
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from rlstore.distributed import actors
from rlstore.distributed.chunks import chunks_for, joined
from rlstore.distributed.messages import Status
from rlstore.errors import Error, StateError

if TYPE_CHECKING:
    from ray import ObjectRef
    from ray.actor import ActorHandle, ActorMethod

MAX_UNANSWERED = 64


class LostShardError(StateError):
    """A shard restarted without its items. It is raised once, and the buffer can then go on."""


class Ticket(NamedTuple):
    """A call to a shard whose answer hasn't been read. `number` orders the calls of a process."""

    shard: int
    number: int
    reference: "ObjectRef | list[ObjectRef]"


class Fleet:
    """One process's connection to the shards: it makes the calls, and notices restarts.

    `statuses` has the newest `Status` from each shard, or None until its first answer.
    """

    def __init__(
        self, shards: list["ActorHandle"], statuses: list[Any], timeout: float | None
    ) -> None:
        self.shards, self.statuses, self.timeout = shards, statuses, timeout
        self.losses: list[str] = []  # that haven't been reported
        self._numbers = itertools.count(1)
        self._noted = [0] * len(shards)
        self._unanswered: list[Ticket] = []
        self._methods: dict[tuple[int, int], ActorMethod] = {}
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self.shards)

    def __reduce__(self) -> tuple[object, ...]:
        return Fleet, (self.shards, list(self.statuses), self.timeout)

    def send(
        self,
        method: str,
        arguments: Mapping[int, tuple[object, ...]],
        nbytes: Mapping[int, float] | None = None,
    ) -> list[Ticket]:
        """Start a call on each shard that has `arguments`. A shard takes its calls in order.

        `nbytes` are the expected sizes of the answers. A wrong guess only costs time.
        """
        tickets = []
        with self._lock:
            peak = max((status.peak for status in self.statuses if status), default=(0, 0.0))
            for shard, each in arguments.items():
                chunks = chunks_for(nbytes[shard]) if nbytes else 1
                reference = self._submit(shard, (peak, method, *each), chunks)
                tickets.append(Ticket(shard, next(self._numbers), reference))
        return tickets

    def _submit(
        self, shard: int, arguments: tuple[object, ...], chunks: int
    ) -> "ObjectRef | list[ObjectRef]":
        actors.connected()
        actor = self.shards[shard]
        if chunks == 1:
            return actor.call.remote(*arguments)
        if (shard, chunks) not in self._methods:
            self._methods[shard, chunks] = actor.call_in_chunks.options(num_returns=chunks)
        return self._methods[shard, chunks].remote(chunks, *arguments)

    def _answer(self, ticket: Ticket, timeout: float | None) -> Any:
        return actors.answer(ticket.reference, timeout, f"Shard {ticket.shard}")

    def outcomes(
        self, tickets: list[Ticket], patient: bool = False
    ) -> dict[int, tuple[Status, Any]]:
        """The status after each call, and its result or the error that refused it."""
        outcomes = {}
        for ticket in tickets:
            answer = self._answer(ticket, None if patient else self.timeout)
            fields, result = joined(answer) if type(answer) is list else answer
            outcomes[ticket.shard] = (status := Status(*fields)), result
            self._note(ticket.shard, ticket.number, status)
        return outcomes

    def _note(self, shard: int, number: int, status: Status) -> None:
        with self._lock:
            if number < self._noted[shard]:
                return
            before, self.statuses[shard], self._noted[shard] = self.statuses[shard], status, number
            if before is not None and before.history != status.history:
                self.losses.append(
                    f"Shard {shard} restarted without its items: it had {before.size:,} when this "
                    "process last heard from it."
                )

    def report_losses(self) -> None:
        if self.losses:
            with self._lock:
                losses, self.losses = self.losses, []
            if losses:
                raise LostShardError(
                    f"{' '.join(losses)} The buffer can go on with what is left.\nTo survive "
                    "restarts, give each shard a LazyMemmapStorage(scratch_dir=..., resume=True), "
                    "on a shared file system if whole machines may be lost."
                )

    def receive(
        self, tickets: list[Ticket], patient: bool = False
    ) -> dict[int, tuple[Status, Any]]:
        """`outcomes`, with any loss or refusal raised."""
        outcomes = self.outcomes(tickets, patient)
        self.report_losses()
        for _, result in outcomes.values():
            if isinstance(result, Error):
                raise result
        return outcomes

    def ask(self, method: str, arguments: Mapping[int, tuple[object, ...]]) -> dict[int, Any]:
        return {i: result for i, (_, result) in self.receive(self.send(method, arguments)).items()}

    def ask_all(self, method: str, *arguments: object) -> list[Any]:
        return list(self.ask(method, dict.fromkeys(range(len(self)), arguments)).values())

    def tell(self, method: str, arguments: Mapping[int, tuple[object, ...]]) -> None:
        """`send` a call that can't be refused, and leave its answer to `settle`."""
        if len(self._unanswered) >= MAX_UNANSWERED:
            self.settle()
        tickets = self.send(method, arguments)
        with self._lock:
            self._unanswered += tickets

    def settle(self) -> None:
        if self._unanswered:
            with self._lock:
                tickets, self._unanswered = self._unanswered, []
            self.receive(tickets)
