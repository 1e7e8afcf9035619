"""What a trainer says of its own loop. The times of its requests cannot show this, since it reads ahead."""

from typing import Annotated

from pydantic import Field

from batchfeed.schema.base import Count, Document, is_absent

MAX_PLACE_LENGTH = 120

Seconds = Annotated[float, Field(ge=0, le=1e9)]
Share = Annotated[float, Field(ge=0, le=1)]


class LoopReport(Document):
    """How one rank has spent the last `seconds`."""

    seconds: Seconds
    steps: Count = Field(description="The batches that the loop got in that time.")
    stuck_seconds: Seconds = Field(0, description="Since its last batch, if that is far longer than is usual for it.")
    next_in: Seconds = Field(description="While the process runs, the next report comes within this time.")
    data_share: Share = Field(description="The part of the time in which it waited for a batch.")
    peer_share: Share = Field(0, description="The part in which it is known to have waited for other ranks.")
    cpu_share: Seconds = Field(0, description="The process's CPU time over the time; above 1 with several threads.")
    place: str = Field("", max_length=MAX_PLACE_LENGTH, description="The line at which it was most often found.")
    place_share: Share = 0
    left_at: Count | None = Field(
        default=None,
        exclude_if=is_absent,
        description="The loop has been left. The steps before this are to be committed; later ones were read ahead.",
    )
