"""A process's place among those of a job."""

from typing import NamedTuple, Self

from batchfeed.client.consuming.frameworks import unseen_processes
from batchfeed.errors import InvalidArgument


class Place(NamedTuple):
    """Which data a process takes. Processes that hold parts of one copy of the model are replicas of one rank."""

    rank: int
    world_size: int
    replica: int = 0
    replicas: int = 1

    @classmethod
    def of(cls, process: int, processes: int, replicas: int) -> Self:
        """Neighbouring processes share one copy of the model in tensor, context and sequence parallelism."""
        rank, replica = divmod(process, replicas)
        return cls(rank, processes // replicas, replica, replicas)


def check_processes(framework: str, processes: int) -> None:
    if fault := unseen_processes(framework, processes):
        raise InvalidArgument(fault)
