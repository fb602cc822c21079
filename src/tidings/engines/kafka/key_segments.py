"""The write that lets Kafka compact erased data keys away when their topic is quiet.

Kafka never compacts a topic's newest segment, and ends one only at a write, whatever `max.compaction.lag.ms` says.
"""

import time
from contextlib import suppress

from tidings._base import limits
from tidings._base.errors import NotFound, PublishError
from tidings._base.model.log import OutgoingRecord
from tidings._base.model.outgoing_records import stamp
from tidings._base.runtime.backoff import Backoff
from tidings.engines.kafka.log import KafkaLog
from tidings.engines.kafka.topic_settings import SEGMENT_SECONDS

_CHECK_INTERVAL = 600.0
_QUIET_FOR = SEGMENT_SECONDS + 3600  # With room for clocks that differ.
_FILLER = b"filler"  # The key of a tombstone that deletes nothing.


async def keep_ending_segments(log: KafkaLog) -> None:
    topic = log.clients.address.prefix + limits.DATA_KEYS_TOPIC
    await Backoff(f"ending the newest segment of {topic}").every(_CHECK_INTERVAL, lambda: _end_segment(log, topic))


async def _end_segment(log: KafkaLog, topic: str) -> None:
    """It writes once in each quiet spell. It does no harm if several processes do so together."""
    with suppress(NotFound):
        [recent, *_] = await log.offsets.locate(topic, time.time() - _QUIET_FOR)
        [end, *_] = await log.offsets.locate(topic, "end")
        if end == 0 or recent < end:
            return
        if all(it.key != _FILLER for it in (await log.first_batch(topic, 0, end - 1)).records):
            filler = OutgoingRecord(topic, _FILLER, None, stamp("tidings", limits.DATA_KEYS_TOPIC, time.time()), 0)
            [result] = await log.appender.append([filler])
            if isinstance(result, PublishError):
                raise result
