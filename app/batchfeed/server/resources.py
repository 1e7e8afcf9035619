"""What the routes of one server share."""

from collections import Counter
from dataclasses import dataclass, field
from importlib.metadata import version

from fastapi import Request

from batchfeed.engine.registry import Service
from batchfeed.ingest.data_root import DataRoot
from batchfeed.ingest.mixes.registry import Mixes
from batchfeed.ingest.readers.registry import Readers
from batchfeed.ingest.sources.registry import Sources
from batchfeed.schema.limits import Limits
from batchfeed.server.auth.origins import OriginGuard
from batchfeed.server.auth.tokens import Tokens
from batchfeed.server.bodies.budget import BodyBudget
from batchfeed.server.bodies.workers import Workers
from batchfeed.server.troubled import TroubledQueues

VERSION = version("batchfeed")


@dataclass(frozen=True)
class Resources:
    service: Service
    limits: Limits
    tokens: Tokens
    origins: OriginGuard
    body_budget: BodyBudget
    workers: Workers
    data_root: DataRoot
    readers: Readers
    sources: Sources
    mixes: Mixes
    waiters: Counter[object] = field(default_factory=Counter)
    troubled: TroubledQueues = field(default_factory=TroubledQueues)


def resources_of(request: Request) -> Resources:
    resources: Resources = request.app.state.resources
    return resources
