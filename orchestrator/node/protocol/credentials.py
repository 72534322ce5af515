"""What the two ends of a link for files know each other by."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Credentials:
    """A certificate and its key, as PEM. Both ends of a link between nodes hold the same, and trust no other."""

    certificate: str
    key: str = field(repr=False)
