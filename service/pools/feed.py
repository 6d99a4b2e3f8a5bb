"""Tells the API's replicas which requests have ended. Each replica follows it with one call at a time."""

from collections.abc import Sequence

from pissa_serve.service.records.notices import Ended


class Feed:
    def publish(self, ended: Sequence[Ended]) -> None:
        """Called on the engine's thread, once the outcomes are in the log."""
