"""The endpoints for one topic: its figures, its events, and publishing a test event."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from msgspec import Struct

from tidings._base.errors import InvalidEvent
from tidings._base.model.cloudevents import parse_time
from tidings._base.model.filters import envelope_filter
from tidings._base.model.keys import encode_key
from tidings._base.model.log import Record
from tidings._base.model.topic import check_topic_name
from tidings._base.schemas.contract import Contract, replies_of
from tidings._core.admin import audit
from tidings._core.admin.record_builder import CatalogueMapping, RecordBuilder
from tidings._core.admin.schemas import topic_schemas
from tidings._core.catalogue.catalogue import DECLARATIONS, TopicDeclaration
from tidings._core.catalogue.contracts import contract_in
from tidings._core.catalogue.times import locate_time
from tidings._core.packing.packer import StillPacked
from tidings._http.gateway.problems import Problem
from tidings._tools.console.api.call import ApiCall, whole_number
from tidings._tools.console.api.event_json import summary
from tidings._tools.console.event_search import Search, newest
from tidings._tools.console.scope import check_shown

_PAGE = 50
_SOURCE = "console"


class _TestEvent(Struct, forbid_unknown_fields=True):
    """The body of a request to publish a test event."""

    data: str
    key: str = ""


class _RulesWithKey(CatalogueMapping):
    """A mapping with the form's key.

    A key that is given wins over the declared field. With neither, the event has none, as the form says.
    """

    def __init__(self, topic: str, declared: TopicDeclaration | None, key: str, contract: Contract) -> None:
        super().__init__(topic, declared, None, keyless=not (declared and declared.key), contract=contract)
        self._given = key

    def key_of(self, event: bytes) -> bytes | None:
        return encode_key(self._given) if self._given else super().key_of(event)


async def show(call: ApiCall) -> object:
    await check_shown(call.admin, call.name)
    return {"history": list(call.survey.topic_history(call.name).points)}


async def schemas(call: ApiCall) -> object:
    await check_shown(call.admin, call.name)
    contracts = await call.admin.contracts()
    return [topic_schemas(name, contracts[name]) for name in (call.name, replies_of(call.name)) if name in contracts]


async def browse(call: ApiCall) -> object:
    await check_shown(call.admin, call.name)
    engine = call.admin.connection.engine
    name, equals, value = call.query("attribute").strip().partition("=")
    if name and not equals:
        raise Problem(400, "write the attribute as name=value")
    wanted = envelope_filter(call.query("subject").strip() or None, {name: value} if equals else None)
    times = {it: max(0.0, parse_time(text).timestamp()) for it in ("since", "until") if (text := call.query(it))}
    if len(times) == 2 and times["since"] >= times["until"]:
        raise Problem(400, "the time in From is later than the time in To")
    locate = partial(locate_time, engine, call.admin.connection.catalogue, call.name)
    since = await locate(times["since"]) if "since" in times else None
    before = None
    if position := call.query("before"):
        before = [whole_number(offset, "an offset") for offset in position.split(".")]
    elif "until" in times:
        before = await locate(times["until"])
    search = Search(call.query("text"), call.query("key") or None, wanted, await _data_to_search(call))
    page = await newest(engine, call.name, search, _PAGE, before, since)
    return {
        "events": [await summary(call.admin, call.name, event) for event in page.events],
        "scanned": page.covered,
        "before": page.before and ".".join(map(str, page.before)),
    }


async def publish(call: ApiCall) -> object:
    event, connection = await call.body(_TestEvent), call.admin.connection
    [spec] = await connection.ensure(await call.admin.topic(check_topic_name(call.name)))
    contract = contract_in(connection.catalogue, spec.name)
    rules = _RulesWithKey(spec.name, connection.catalogue.get(DECLARATIONS, spec.name), event.key, contract)
    builder = RecordBuilder(spec, rules, _SOURCE, connection.clock.stamp, spec.name in connection.packer.erasable)
    record = builder.build("The event", event.data.strip().encode())
    if event.key and record.key != rules.normal(encode_key(event.key)):
        raise InvalidEvent("the Key differs from the event's partitionkey. Make them the same, or leave Key empty")
    offset = await connection.append(spec, record)
    await audit.record(connection, "publish", spec.name, count=1, ids=[record.attributes["id"]])
    return {"topic": spec.name, "partition": record.partition, "offset": str(offset), "id": record.attributes["id"]}


async def _data_to_search(call: ApiCall) -> Callable[[Record], bytes | None]:
    """Encrypted data is searched, and blobs are not."""
    if call.name in (packer := call.admin.connection.packer).erasable:
        await packer.keys.refresh()

    def data_of(record: Record) -> bytes | None:
        with suppress(StillPacked):
            if unpacked := packer.unpack_now(call.name, record, stale_ok=True):
                return unpacked.value
        return None

    return data_of
