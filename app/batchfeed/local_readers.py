"""Readers in this process, with no server: `AsyncReader` over an in-process service.

Readers with the same `container` and `shared_name`, or failing that `name`, are one reader. With neither name a reader
is private. Use a reader from one event loop at a time.
"""

from typing import IO, Any, NoReturn, TypedDict, Unpack

from batchfeed.client.readers import AsyncReader, ReaderContext
from batchfeed.client.retry import Retries
from batchfeed.client.runtime import Tasks, run_blocking
from batchfeed.errors import InvalidArgument
from batchfeed.formats.streams import cannot_open
from batchfeed.ingest.readers.registry import Readers
from batchfeed.ingest.urls.finding import Urls
from batchfeed.ingest.urls.names import is_url
from batchfeed.local import _shared
from batchfeed.protocol import AUTOMATIC_PREFIX, fresh_id
from batchfeed.schema.base import check_container, check_name
from batchfeed.schema.reader import SharedReaderSpec
from batchfeed.storage.catalog.base import MemoryCatalog

_urls = Urls()


def _open(name: str) -> IO[bytes]:
    if is_url(name):
        return _urls.open(name)
    try:
        return open(name, "rb")
    except (OSError, ValueError) as error:
        raise cannot_open(name, error) from None


_shared_readers = Readers(_shared.catalog, _open)


class _Naming(TypedDict, total=False):
    container: str | None
    shared_name: str | None
    name: str | None


class _FileOptions(_Naming, total=False):
    max_record_bytes: int


class _StreamOptions(_FileOptions, total=False):
    compression: str | None


class _LocalReader(AsyncReader):
    def __init__(
        self, *, container: str | None = None, shared_name: str | None = None, name: str | None = None, **fields: Any
    ) -> None:
        spec, name = SharedReaderSpec.parse(fields), shared_name or name
        if spec.durable:
            raise InvalidArgument("only a reader on a server can be durable; use save_state")
        readers = _shared_readers if name else Readers(MemoryCatalog(), _open)
        place = check_container(container), check_name(name or fresh_id(AUTOMATIC_PREFIX))
        backend, _ = run_blocking(readers.put(*place, spec))
        super().__init__(ReaderContext(backend, Retries(Tasks(), 0), run_blocking(backend.info())))

    def __reduce__(self) -> NoReturn:
        raise TypeError("an in-process reader cannot be pickled; to share one between processes, use a server")


class IdentityReader(_LocalReader):
    """Gives each work item as both key and value."""

    def __init__(self, **naming: Unpack[_Naming]) -> None:
        super().__init__(kind="identity", **naming)


class WholeFileReader(_LocalReader):
    """Gives each file's name and all its bytes."""

    def __init__(self, **options: Unpack[_FileOptions]) -> None:
        super().__init__(kind="whole_file", **options)


class TextLineReader(_LocalReader):
    """Gives each line without its ending, keyed `name:line`, counting from 1."""

    def __init__(self, skip_header_lines: int = 0, **options: Unpack[_StreamOptions]) -> None:
        super().__init__(kind="text_line", skip_header_lines=skip_header_lines, **options)


class FixedLengthRecordReader(_LocalReader):
    """Gives records of `record_bytes` each, keyed `name:index`. `encoding` is TensorFlow's name for `compression`."""

    def __init__(
        self,
        record_bytes: int,
        header_bytes: int = 0,
        footer_bytes: int = 0,
        hop_bytes: int = 0,
        *,
        encoding: str | None = None,
        **options: Unpack[_StreamOptions],
    ) -> None:
        sizes: dict[str, Any] = {"header_bytes": header_bytes, "footer_bytes": footer_bytes, "hop_bytes": hop_bytes}
        super().__init__(kind="fixed_length", record_bytes=record_bytes, encoding=encoding, **sizes, **options)


class TFRecordReader(_LocalReader):
    """Gives each payload of a TFRecord file, keyed `name:offset`. GZIP and ZLIB are detected if not stated."""

    def __init__(self, compression: str | None = None, **options: Unpack[_FileOptions]) -> None:
        super().__init__(kind="tfrecord", compression=compression, **options)
