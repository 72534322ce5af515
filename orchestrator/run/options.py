from dataclasses import dataclass


@dataclass
class LaunchOptions:
    probe: bool = True
    share: bool = False
    queue: bool = False
    after: str | None = None  # the id of a run that must succeed first
    like: str | None = None  # the id of the run whose code this one has
    arrival: int = 0  # its place in the queue, once it has one
    suspects: tuple[str, ...] = ()  # nodes that a spare should replace
    fresh: bool = False  # start from step 0, whatever checkpoints there are
    from_run: str | None = None  # the id of the run whose checkpoint this one starts from
    from_name: str = ""  # which of its checkpoints; empty for the newest
