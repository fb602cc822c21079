"""The limits on names and events. They are the same on every engine, so that a service can move between them."""

import re

from tidings._base.errors import ConfigurationError

# Leaves room in a stock broker's 1 MiB for the event's envelope and for a dead letter's error.
EVENT_BYTES = 900 * 1024
# With a blob store.
LARGE_EVENT_BYTES = 256 * 1024 * 1024
# The largest record of another client's that is read.
READABLE_BYTES = 16 * 1024 * 1024
KEY_BYTES = 1024
ATTRIBUTES = 32
ATTRIBUTE_NAME_LENGTH = 64
ATTRIBUTE_VALUE_BYTES = 1024
# Percent-encoding can triple this, and NATS allows 64 KiB of headers.
ATTRIBUTES_BYTES = 16 * 1024
NESTING = 128
PARTITIONS = 1024
CONCURRENCY = 4096
ERROR_BYTES = 16 * 1024
TOPIC_NAME_LENGTH = 200
NAME_LENGTH = 100

INTERNAL_PREFIX = "tidings."
TICKS_PREFIX = "tidings.ticks."  # An app's name follows it.
DATA_KEYS_TOPIC = "tidings.data-keys"
UNREAD_PREFIX = "tidings.unread."  # Of the topic in which a source sets aside what does not fit its own.


def check_name(name: str, what: str, longest: int = NAME_LENGTH) -> str:
    """Return the name, or raise ConfigurationError. `what` is the thing to be named, such as "a topic"."""
    if not isinstance(name, str) or len(name) > longest or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]*", name):
        raise ConfigurationError(
            f"{name!r} cannot name {what}: use at most {longest} ASCII letters, digits, '.', '_' and '-', "
            "starting with a letter or digit"
        )
    return name
