"""The feed of one host, which is a cluster of one."""

from abc import abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import TYPE_CHECKING

from mltop.feeds.feed import Commands, Feed
from mltop.model.snapshot import Round

if TYPE_CHECKING:
    from mltop.diagnosis.cluster.facts import Facts


class HostFeed(Feed, Commands):
    answered = True

    @property
    @abstractmethod
    def facts(self) -> "Facts":
        """The facts that go with the latest round."""

    @abstractmethod
    def paced(self, next_tick: Callable[[], Awaitable[bool]]) -> AsyncGenerator[Round, None]:
        """Yield a round whenever `next_tick` returns, which says whether that is the last."""

    def commands(self, host: str) -> Commands:
        return self

    def look_at(self, host: str | None) -> None:
        """Do nothing: the only host always has every detail."""
