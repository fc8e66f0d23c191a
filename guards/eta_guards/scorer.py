"""What a guard must know about any model that it serves."""

from typing import Protocol, runtime_checkable


class Scorer(Protocol):
    """A loaded model. Its methods block, and a guard calls them from one thread at a time.

    A score depends on its own input alone, never on the rest of the batch or on earlier calls.
    A method that raises must stay usable: the guard retries each half of a failed batch.
    """

    @property
    def name(self) -> str:
        """The model, as responses, logs and metrics name it."""

    @property
    def threshold(self) -> float | None:
        """Where this model's score flags, or None if the operator has to say."""

    @property
    def production(self) -> bool:
        """False for a stand-in that only lets the system run on small machines."""


@runtime_checkable
class RemoteScorer(Protocol):
    """A scorer whose model another server runs. Several threads call it at once."""

    @property
    def lanes(self) -> int:
        """How many batches to keep in flight."""

    def answers(self) -> bool:
        """Whether that server is up."""
