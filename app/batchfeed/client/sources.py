"""The public sources. `AsyncSource` has the logic, and `Source` runs it on blocking I/O."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

from batchfeed.client.retry import Deadline, Retries
from batchfeed.client.runtime import Runtime, run_blocking
from batchfeed.client.transport.answers import Model, no_content
from batchfeed.client.transport.http import HttpBackend
from batchfeed.errors import BatchfeedError, DeadlineExceeded, NotFound
from batchfeed.schema.base import check_container, check_name
from batchfeed.schema.source import Format, SourceInfo, SourceList, SourceSpec

Files = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.5


class SourceFields(TypedDict, total=False):
    format: Format | None
    reader: str | Mapping[str, Any] | None
    features: Mapping[str, Any] | None
    sequence_features: Mapping[str, Any] | None
    compression: str | None
    columns: Sequence[str] | Mapping[str, str] | None
    records: str | None
    layout: Literal["keyed", "columns"] | None
    survey_bytes: int | None
    dtypes: Mapping[str, Any]
    fill: Mapping[str, Any]
    pad: Mapping[str, Any]
    encoding: str | None
    delimiter: str | None
    decimal: Literal[".", ","] | None
    header_line: int | None
    quotes: bool | None
    max_record_bytes: int
    on_error: Literal["fail", "skip"]
    num_epochs: int | None
    shuffle: bool
    seed: int
    parallel: int
    block_length: int
    queue_spec: Mapping[str, Any] | None
    close: bool | None


@dataclass(frozen=True)
class RemoteSources:
    """The sources of a server. Every call is safe to repeat."""

    server: HttpBackend
    runtime: Runtime
    retries: Retries

    async def call(
        self, model: type[Model], method: str, path: str, container: str, body: Mapping[str, Any] | None = None
    ) -> Model:
        return await self.retries.run(lambda: self.server.call_for(model, method, path, {"container": container}, body))

    async def create(
        self, name: str, container: str | None, files: Files, queue: str, fields: SourceFields
    ) -> "AsyncSource":
        listed = [files] if isinstance(files, str | os.PathLike) else files
        patterns = [os.fspath(each) if isinstance(each, os.PathLike) else each for each in listed]
        spec = SourceSpec.parse({**fields, "files": patterns, "queue": queue})
        source = AsyncSource(self, check_container(container), check_name(name))
        body = spec.model_dump(mode="json", include=spec.model_fields_set)
        await self.call(SourceInfo, "PUT", f"/v1/sources/{name}", source.container, body)
        return source

    async def attach(self, name: str, container: str | None) -> "AsyncSource":
        source = AsyncSource(self, check_container(container), check_name(name))
        await source.info()
        return source

    async def infos(self, container: str | None) -> list[SourceInfo]:
        return (await self.call(SourceList, "GET", "/v1/sources", check_container(container))).sources


class AsyncSource:
    """The twin of `Source`, whose methods are awaited."""

    def __init__(self, remote: RemoteSources, container: str, name: str) -> None:
        self.container, self.name = container, name
        self._remote = remote

    async def _call(self, method: str, route: str = "") -> SourceInfo:
        return await self._remote.call(SourceInfo, method, f"/v1/sources/{self.name}{route}", self.container)

    async def info(self) -> SourceInfo:
        return await self._call("GET")

    async def wait(self, *, timeout: float | None = None) -> SourceInfo:
        deadline, pause = Deadline(timeout), _FIRST_PAUSE
        while (info := await self.info()).state == "running":
            if not deadline.left:
                raise DeadlineExceeded(f"timed out: source {self.name!r} is still running, at {info.records} records")
            await self._remote.runtime.sleep(min(pause, deadline.left))
            pause = min(2 * pause, _LONGEST_PAUSE)
        if info.error is None:
            return info
        kind = next((kind for kind in BatchfeedError.__subclasses__() if kind.code == info.error.code), BatchfeedError)
        raise kind(info.error.detail, **info.error.model_dump(include={"file", "offset"}, exclude_none=True))

    async def stop(self) -> SourceInfo:
        return await self._call("POST", "/stop")

    async def delete(self) -> None:
        async def send() -> None:
            path, query = f"/v1/sources/{self.name}", {"container": self.container}
            no_content(await self._remote.server.call("DELETE", path, query))

        with suppress(NotFound):
            await self._remote.retries.run(send)

    def __repr__(self) -> str:
        return f"<AsyncSource {self.container}/{self.name}>"


class Source:
    """Files that the server reads into a queue."""

    def __init__(self, calls: AsyncSource) -> None:
        self.container, self.name = calls.container, calls.name
        self._calls = calls

    def info(self) -> SourceInfo:
        """Its state and progress."""
        return run_blocking(self._calls.info())

    def wait(self, *, timeout: float | None = None) -> SourceInfo:
        """Wait until it has finished or been stopped. If it has failed, its error is raised."""
        return run_blocking(self._calls.wait(timeout=timeout))

    def stop(self) -> SourceInfo:
        """Stop it for good, and leave its queue open. It adds no record after this returns."""
        return run_blocking(self._calls.stop())

    def delete(self) -> None:
        """Stop it and forget it. It is no error if it is already gone."""
        run_blocking(self._calls.delete())

    def __repr__(self) -> str:
        return f"<Source {self.container}/{self.name}>"
