"""The public mixes. A mix is a queue, with two more calls."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from batchfeed.client.context import QueueContext
from batchfeed.client.queues import AsyncQueue, Queue
from batchfeed.client.retry import Retries
from batchfeed.client.runtime import run_blocking
from batchfeed.client.subscriptions import AsyncSubscription, Subscription
from batchfeed.client.transport.answers import Model
from batchfeed.client.transport.http import HttpBackend
from batchfeed.errors import InvalidArgument
from batchfeed.schema.base import brief, check_container, check_name
from batchfeed.schema.mix import MixInfo, MixList, MixSpec, MixWeights, Until

# Each key is a queue, a subscription, a queue's name, or "QUEUE/SUBSCRIPTION". `Mapping` is invariant in its keys.
Weights = Mapping[Any, float]


class MixFields(TypedDict, total=False):
    by: str | None
    until: Until
    tag: str | None
    kind: str
    capacity: int | None
    min_after_dequeue: int | None
    seed: int
    seed2: int
    max_bytes: int | None
    durable: bool | None
    fit_records: int
    subscriptions: Sequence[str] | None
    keep: bool


def _inputs(weights: Weights, container: str) -> list[dict[str, Any]]:
    if not isinstance(weights, Mapping):
        raise InvalidArgument(f"expected a weight for each input, as in {{'web': 7, 'code': 3}}, got {brief(weights)}")
    return [_place(key, container) | {"weight": weight} for key, weight in weights.items()]


def _place(key: object, container: str) -> dict[str, Any]:
    if isinstance(key, str):
        queue, slash, subscription = key.partition("/")
        return {"queue": queue, "subscription": subscription if slash else None}
    if not isinstance(key, Queue | AsyncQueue | Subscription | AsyncSubscription):
        raise InvalidArgument(f"an input is a queue, its name or a subscription, not {brief(key)}")
    if key._context.remote is None:
        raise InvalidArgument(f"the input {key!r} lives in this process; a mix reads queues of its server")
    if key.container != container:
        raise InvalidArgument(f"the input {key!r} is not in the mix's container, {container!r}")
    if isinstance(key, Queue | AsyncQueue):
        return {"queue": key.name}
    return {"queue": key.queue_name, "subscription": key.name}


@dataclass(frozen=True)
class RemoteMixes:
    """The mixes of a server. Every call is safe to repeat."""

    server: HttpBackend
    retries: Retries

    async def _call(
        self, model: type[Model], method: str, route: str, body: Mapping[str, Any] | None = None, **query: str
    ) -> Model:
        return await self.retries.run(lambda: self.server.call_for(model, method, f"/v1/mixes{route}", query, body))

    async def create(self, name: str, container: str | None, weights: Weights, fields: MixFields) -> None:
        container = check_container(container)
        own = {key: value for key, value in fields.items() if key in ("by", "until", "tag")}
        rest = {key: value for key, value in fields.items() if key not in own}
        spec = MixSpec.parse({**own, "inputs": _inputs(weights, container), "queue_spec": rest})
        await self._call(MixInfo, "PUT", f"/{check_name(name)}", spec.model_dump(mode="json"), container=container)

    async def info(self, name: str, container: str | None) -> MixInfo:
        return await self._call(MixInfo, "GET", f"/{check_name(name)}", container=check_container(container))

    async def infos(self, container: str | None) -> list[MixInfo]:
        return (await self._call(MixList, "GET", "", container=check_container(container))).mixes

    async def set_weights(self, mix: "Mix | AsyncMix", weights: Weights) -> MixInfo:
        by_name = {each["queue"]: each["weight"] for each in _inputs(weights, mix.container)}
        if len(by_name) < len(weights):
            raise InvalidArgument("an input is given twice")
        body, query = MixWeights(weights=by_name).model_dump(), {"container": mix.container}
        return await self._call(MixInfo, "PUT", f"/{mix.name}/weights", body, **query, incarnation=mix.incarnation)


class Mix(Queue):
    """A queue that the server fills from other queues, by weight. Deleting it ends the mix."""

    def __init__(self, context: QueueContext, remote: RemoteMixes) -> None:
        super().__init__(context)
        self._remote = remote

    def set_weights(self, weights: Weights) -> MixInfo:
        """One for every input, by its queue's name. They apply to each record that enters after this returns."""
        return run_blocking(self._remote.set_weights(self, weights))

    def mix_info(self) -> MixInfo:
        """Its state, what each input has given, and which one it waits for."""
        return run_blocking(self._remote.info(self.name, self.container))


class AsyncMix(AsyncQueue):
    """The twin of `Mix`, whose methods are awaited."""

    def __init__(self, context: QueueContext, remote: RemoteMixes) -> None:
        super().__init__(context)
        self._remote = remote

    async def set_weights(self, weights: Weights) -> MixInfo:
        return await self._remote.set_weights(self, weights)

    async def mix_info(self) -> MixInfo:
        return await self._remote.info(self.name, self.container)
