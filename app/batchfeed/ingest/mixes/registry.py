"""The mixes of a store."""

from contextlib import AsyncExitStack, suppress

import anyio

from batchfeed.engine.queue import QueueService
from batchfeed.engine.registry import Service
from batchfeed.errors import DataLoss, InvalidArgument, NotFound, SpecMismatch
from batchfeed.ingest.jobs.registry import Jobs
from batchfeed.ingest.jobs.state import JobRepository
from batchfeed.ingest.mixes.inputs import CONSUMER_SPEC, find_input, naming, release
from batchfeed.ingest.mixes.planning import check_lasting, check_no_cycle, queue_spec_of
from batchfeed.ingest.mixes.runner import MixRunner
from batchfeed.ingest.mixes.state import InputPosition, Position, StoredMix
from batchfeed.protocol import fresh_id
from batchfeed.schema.base import brief
from batchfeed.schema.mix import MixInfo, MixInputInfo, MixSpec
from batchfeed.schema.queue import QueueSpec

# Ranks that start together all create the mix. This is the time that another server gets from its queue to its entry.
_RIVAL_SECONDS = 2.0


class Mixes(Jobs[StoredMix]):
    plural = "mixes"

    def __init__(self, service: Service) -> None:
        super().__init__(service, JobRepository(service.catalog, StoredMix))
        self._creating = anyio.Lock()

    def _runner(self, mix: StoredMix, owner: str) -> MixRunner:
        return MixRunner(self._service, self._repository, mix, owner)

    async def put(self, container: str, name: str, spec: MixSpec, may_produce: bool) -> tuple[MixInfo, bool]:
        """The mix, and whether this call created it. Only a caller who `may_produce` can use a queue that exists."""
        created = None
        async with self._creating:
            while not (mix := created or await self._find_live(container, name)):
                created = await self._create(container, name, spec, may_produce)
        own = MixSpec.parse(mix.spec)
        if list(spec.weights.values()) == mix.weights:  # A caller may state the first weights, or the present ones.
            pairs = zip(own.inputs, mix.weights, strict=True)
            own = own.model_copy(update={"inputs": tuple(each.model_copy(update={"weight": w}) for each, w in pairs)})
        if differences := own.differences(spec):
            raise SpecMismatch(
                f"mix {name!r} exists with another spec: {'; '.join(differences.values())}", fields=list(differences)
            )
        await self._acquire(mix)
        return await self._info(mix), created is not None

    async def _create(self, container: str, name: str, spec: MixSpec, may_produce: bool) -> StoredMix | None:
        """Gives None if another server has created it meanwhile."""
        others = {each.name: MixSpec.parse(each.spec) for each in await self._repository.all(container)}
        self._service.limits.check_room("mixes", len(others))
        check_no_cycle(name, spec, others)
        inputs = []
        for each in spec.inputs:
            with naming(each):
                inputs.append(queue := await find_input(self._service, container, each, None))
                self._service.limits.check_room("consumers", await queue.consumer_count())
                await check_lasting(queue)
        wanted, weights = queue_spec_of(spec, inputs), list(spec.weights.values())
        mix = StoredMix(
            container=container,
            name=name,
            id=fresh_id(),
            spec=spec.model_dump(mode="json"),
            incarnation="",
            durable=None,
            input_incarnations=[each.identity.incarnation for each in inputs],
            weights=weights,
            position=Position(inputs=[InputPosition(weight=weight) for weight in weights]),
        )
        async with AsyncExitStack() as undo:
            for each, queue in zip(spec.inputs, inputs, strict=True):
                with naming(each):
                    await queue.put_consumer(mix.producer, CONSUMER_SPEC, None)
                undo.push_async_callback(release, queue, mix.producer, 0)
            if (output := await self._new_queue(container, name, wanted, may_produce)) is None:
                return None
            # It must last as long as any of its queues does, to take its consumers off those that remain.
            durable = {each.identity.spec.durable for each in [output, *inputs]}
            mix.incarnation = output.identity.incarnation
            mix.durable = next(each for each in (True, None, False) if each in durable)
            later = undo.pop_all()  # If the store gives no answer, the mix may exist, and needs its consumers.
        if await self._repository.add(mix):
            await output.claim_producer(mix.producer, fresh_id())  # From now on, the queue takes no other records.
            return mix
        await later.aclose()
        return None

    async def _new_queue(self, container: str, name: str, spec: QueueSpec, may_produce: bool) -> QueueService | None:
        """An equal queue that was never used will do, since a server may die between making it and saving the mix."""
        is_unused = False
        with suppress(SpecMismatch):
            queue, is_new = await self._service.put_queue(container, name, spec)
            info = await queue.info()
            is_unused = not (info.counters.enqueued or info.closed)
            if is_new or (is_unused and may_produce):
                return queue
        with anyio.move_on_after(_RIVAL_SECONDS if is_unused and self._leased else 0):
            while not await self._repository.get(container, name):
                await anyio.sleep(0.05)
        if await self._repository.get(container, name):
            return None
        raise SpecMismatch(f"queue {name!r} exists, and is not a mix; choose another name", fields=["name"])

    async def set_weights(self, queue: QueueService, weights: dict[str, float]) -> MixInfo:
        """Once this returns, every record that enters the queue follows these weights."""
        mix = await self._get(queue.identity.container, queue.identity.name)
        if weights.keys() != set(names := list(MixSpec.parse(mix.spec).weights)):
            raise InvalidArgument(f"give one weight for each of the inputs {names}, not for {brief(list(weights))}")
        listed = [weights[name] for name in names]
        if not (changed := await self._repository.change(mix, lambda now: now.state == "running", weights=listed)):
            raise InvalidArgument(f"mix {mix.name!r} has ended, so its weights cannot change")
        if changed.position.weights != listed:
            await queue.claim_producer(mix.producer, fresh_id())  # This refuses the rest of the run that is under way.
        return await self.info(mix.container, mix.name)

    async def info(self, container: str, name: str) -> MixInfo:
        return await self._info(await self._find_live(container, name) or await self._get(container, name))

    async def infos(self, container: str) -> list[MixInfo]:
        infos = []
        for mix in await self._repository.all(container):
            with suppress(NotFound):
                infos.append(await self.info(container, mix.name))
        return infos

    async def delete(self, container: str, name: str) -> None:
        """The mix and its queue."""
        if queue := await self._queue_of(mix := await self._get(container, name)):
            await self.delete_queue(queue)
        else:
            await self._delete(mix)

    async def delete_queue(self, queue: QueueService) -> None:
        """Any queue. If it is a mix's, the mix is stopped first, while the queue can still say what it has had."""
        if mix := await self._repository.get(queue.identity.container, queue.identity.name):
            await self._stop(mix)
        await queue.delete()
        if mix:
            await self._repository.remove(mix)

    async def _info(self, mix: StoredMix) -> MixInfo:
        if mix.state != "running" and not mix.announced:
            mix = await self._announce(mix)
        spec, position = MixSpec.parse(mix.spec), mix.position
        if not mix.announced and (queue := await self._queue_of(mix)):
            position = mix.position_at((await queue.producer(mix.producer)).next_offset)
        awaited = mix.awaited if mix.weights == mix.position.weights else None
        inputs = [
            MixInputInfo(
                **each.model_dump(exclude={"weight"}), **own.model_dump(), share=share, awaited=index == awaited
            )
            for index, (each, own, share) in enumerate(zip(spec.inputs, position.inputs, position.shares, strict=True))
        ]
        return MixInfo(
            name=mix.name,
            container=mix.container,
            spec=spec,
            state=mix.state,
            id=mix.producer,
            records=position.offset,
            since=position.since,
            inputs=inputs,
            error=mix.error,
        )

    async def _announce(self, mix: StoredMix) -> StoredMix:
        """The inputs get their records back first, so that they have them by the time a trainer sees the end."""
        position, queue = mix.position, await self._queue_of(mix)
        if queue:
            with suppress(NotFound, DataLoss):
                position = mix.position_at((await queue.claim_producer(mix.producer, fresh_id())).next_offset)
        inputs = zip(MixSpec.parse(mix.spec).inputs, mix.input_incarnations, position.inputs, strict=True)
        for each, incarnation, own in inputs:
            with suppress(NotFound, DataLoss):
                found = await find_input(self._service, mix.container, each, incarnation)
                await release(found, mix.producer, own.records)
        if queue is None:
            await self._repository.remove(mix)
            return mix
        with suppress(NotFound, DataLoss):
            await queue.finish_producer(mix.producer)
            if mix.state != "stopped":
                await queue.close(False, f"mix {mix.name!r} failed: {mix.error.detail}" if mix.error else None)
        changes = {"announced": True, "position": position, "run": None, "awaited": None}
        return await self._repository.change(mix, lambda _: True, **changes) or mix
