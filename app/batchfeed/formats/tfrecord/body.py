"""An enqueue's body that is a TFRecord file of Examples."""

import io

from batchfeed.errors import InvalidArgument, TooLarge
from batchfeed.formats.examples.records import ExampleDecoder, renumbered
from batchfeed.formats.streams import open_stream
from batchfeed.formats.tfrecord.files import tfrecord_chunks
from batchfeed.records.records import SIZE_BYTES, Records, joined
from batchfeed.records.rows import Bytes
from batchfeed.schema.limits import Limits
from batchfeed.schema.queue import QueueSpec

MEDIA_TYPE = "application/x-tfrecord"

# The server reserves memory for the body alone, but compression, defaults and images make its records larger.
_LARGEST_GROWTH = 64
_ALWAYS_ALLOWED_BYTES = 64 * 2**20


def read_tfrecord_body(spec: QueueSpec, body: Bytes, limits: Limits) -> Records:
    """All the body's records, or an error and none. It may take long, so call it off the event loop."""
    room = min(limits.body_bytes, max(_ALWAYS_ALLOWED_BYTES, _LARGEST_GROWTH * len(body)))
    decoder = ExampleDecoder.of(spec, room)
    parts, nbytes = [], 0
    with open_stream(io.BytesIO(body.data), name="the body") as stream:
        for chunk in tfrecord_chunks(stream, max_record_bytes=min(room, limits.record_bytes)):
            if chunk.end.index > limits.batch_records:
                raise limits.too_large("batch_records", f"the body has {chunk.end.index} records or more")
            # Even an empty value takes room for its size.
            _check_growth(chunk.end.index * len(spec.components) * SIZE_BYTES, body, room)
            try:
                parts.append(decoder.decode(chunk.values))
            except InvalidArgument as error:
                if "record" not in error.details:
                    raise
                error.details["offset"] = chunk.offsets[error.details["record"]]
                raise renumbered(error, chunk.first + error.details["record"]) from None
            nbytes += parts[-1].nbytes
            _check_growth(max(nbytes, chunk.end.offset), body, room)
    return joined(parts or [decoder.decode([])])


def _check_growth(nbytes: int, body: Bytes, room: int) -> None:
    if nbytes > room:
        raise TooLarge(f"the body's {len(body)} bytes unpack to over {room}; send it in parts")
