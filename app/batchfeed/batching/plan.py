"""How the records of one step are shared among ranks."""


def rank_span(records: int, world_size: int, rank: int) -> tuple[int, int]:
    """The start and end of a rank's share. Shares of a short step differ by at most one record."""
    each, extra = divmod(records, world_size)
    start = rank * each + min(rank, extra)
    return start, start + each + (rank < extra)
