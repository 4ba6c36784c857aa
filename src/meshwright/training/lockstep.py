"""Keeping the processes of a loop in step, by one small exchange before each batch.

It carries all that one process may know and the others must: the batch's digest, the end of the
data, a failure, and whatever the caller adds. So all stop before the same step, and none is left
waiting in a collective.
"""

import collections
import traceback
from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import jax

from meshwright.distributed.agreement import exchange, post
from meshwright.errors import Error, OutageError
from meshwright.training.feed import Incoming

T = TypeVar("T")


class StopRequest(Exception):
    """A signal, whose number is the argument, has asked the job to save and end."""


class _News(NamedTuple):
    digest: int | None
    """`None` if the process has no batch."""
    failed: bool
    extra: Any


class Lockstep(Generic[T]):
    """The items of `fetch`, for as long as every process has the same batch and none has failed.

    Args:
        fetch: Gives the next batch and something of the caller's, or `None` at the end.
        extra: Gives a small value to send along. `extras` then has every process's.
        lead: Whether to send each batch's news one batch early. On the devices the exchange then
            comes before the running step, and the host need not wait for that step.
    """

    def __init__(
        self,
        fetch: Callable[[], tuple[Incoming, T] | None],
        extra: Callable[[], Any] = lambda: None,
        lead: bool = False,
    ) -> None:
        self._fetch, self._extra, self._lead = fetch, extra, lead
        self._posted: collections.deque[tuple[tuple[Incoming, T] | None, Callable[[], list[Any]]]]
        self._posted = collections.deque()
        self._ended = False
        self.failure: BaseException | None = None
        """The first thing that went wrong on this process."""
        self.extras: list[Any] = []

    def fail(self, error: BaseException) -> None:
        """End the loop on every process, as soon as all can know."""
        self.failure = self.failure or error

    def __iter__(self) -> Iterator[tuple[Incoming, T]]:
        while True:
            while len(self._posted) <= self._lead:
                self._post()
            item, receive = self._posted.popleft()
            news = [_News(*each) for each in receive()]
            self.extras = [each.extra for each in news]
            ended = [i for i, each in enumerate(news) if each.digest is None]
            if item is not None and not ended and len({each.digest for each in news}) == 1:
                yield item
                continue
            if ended and len(ended) < len(news) and not any(news[i].failed for i in ended):
                self.failure = Error(
                    f"The data of process {ended[0]} ended while process "
                    f"{min(set(range(len(news))) - set(ended))} had more, so all stopped there.\n"
                    "Give every process the same number of batches."
                )
            elif item is not None and not ended:
                self._refuse(item[0])
            self._posted.appendleft((item, receive))
            return

    @property
    def unused(self) -> list[tuple[Incoming, T]]:
        """What was fetched and not yielded."""
        return [item for item, _ in self._posted if item is not None]

    def outcome(self) -> BaseException | None:
        """After the loop: what every process should raise, if any has failed."""
        error, told = self.failure, None
        if isinstance(error, StopRequest):
            told = ["stop", *error.args]
        elif isinstance(error, Error):
            told = ["outage" if isinstance(error, OutageError) else "bad input", str(error)]
        elif error is not None:
            lines = "".join(traceback.format_exception(error))
            told = ["other", f"Process {jax.process_index()} failed.\n{lines}"]
        kinds = {
            "stop": StopRequest,
            "outage": OutageError,
            "bad input": Error,
            "other": RuntimeError,
        }
        for kind, cause in filter(None, exchange(told)):
            return error or kinds[kind](cause)
        return None

    def _post(self) -> None:
        item = None
        if self.failure is None and not self._ended:
            try:
                item = self._fetch()
            except (Exception, SystemExit) as error:
                self.fail(error)
            self._ended = item is None
        digest = None if item is None else item[0].digest
        self._posted.append((item, post(_News(digest, self.failure is not None, self._extra()))))

    def _refuse(self, batch: Incoming) -> None:
        try:
            batch.require_same()
        except Error as error:
            self.fail(error)
