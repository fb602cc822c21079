"""What the console and `tidings publish` store of JSON, where they do not have the topic's code."""

import base64
import io
import json
from dataclasses import dataclass

import pytest

from tests.core.packing.people import records
from tests.tools.console.serving import serving
from tidings import App, ConfigurationError, InvalidEvent, Topic
from tidings.avro import AvroCodec


@dataclass
class Sale:
    till: str


CODEC = AvroCodec(Sale, {"type": "record", "name": "Sale", "fields": [{"name": "till", "type": "string"}]})
SALE = {"till": "t1"}


def cloudevent(**members):
    return {"specversion": "1.0", "id": "1", "source": "s", "type": "t", **members}


def file(event):
    return io.BytesIO(json.dumps(event).encode())


@pytest.mark.parametrize("then_as_bytes", [False, True])
async def test_json_is_never_stored_as_it_is_in_a_topic_of_another_format(url, unique, then_as_bytes):
    sales = Topic(unique("sales"), Sale, codec=CODEC, partitions=1)
    async with App(unique("shop"), url) as app, App(unique("copier"), url) as copier, serving(url) as console:
        await app.publish_many(sales, [])
        if then_as_bytes:
            await copier.publish_many(Topic(sales.name, bytes), [])
        for event in SALE, cloudevent(data=SALE):
            answer = await console.post(f"/api/topics/{sales.name}/events", json={"data": json.dumps(event)})
            assert answer.status_code == 422
            assert "holds application/avro" in answer.text and "tidings publish --app" in answer.text
            with pytest.raises(ConfigurationError, match="holds application/avro"):
                await app.admin.publish(sales.name, file(event))

        encoded = CODEC.encode(Sale("t1"))
        copy = cloudevent(data_base64=base64.b64encode(encoded).decode())
        await console.order(f"/topics/{sales.name}/events", data=json.dumps(copy))
        await app.admin.publish(sales, file(cloudevent(data=SALE)))
        stored = [(it.value, it.attributes().get("datacontenttype")) for it in await records(app, sales.name)]
        assert stored == [(encoded, None), (encoded, "application/avro")]


async def test_what_is_typed_into_an_erasable_topic_is_encrypted_and_needs_a_key(sqlite_url):
    event = {"person": "ann", "text": "secret"}
    nobodys = event | {"person": None}
    async with App("clinic", sqlite_url) as app, App("tool", sqlite_url) as tool, serving(sqlite_url) as console:
        await app.publish_many(Topic("visits", dict, key="person", erasable=True), [])
        await console.order("/topics/visits/events", data=json.dumps(event))
        await tool.admin.publish("visits", file(event))

        answer = await console.post("/api/topics/visits/events", json={"data": json.dumps(nobodys)})
        assert answer.status_code == 422 and "no key, by which it could be erased" in answer.text
        with pytest.raises(InvalidEvent, match="no key, by which it could be erased"):
            await tool.admin.publish("visits", file(event), keyless=True)

        assert [b"secret" in it.value for it in await records(app, "visits")] == [False, False]
        assert (await app.admin.erase("visits", "ann")).events == 2
