from contextlib import closing

import pytest
from confluent_kafka.admin import ConfigResource, NewTopic

from tests.engines.kafka.driving import append, outgoing, read_all, read_batches
from tidings._base.errors import ConfigurationError, NotFound, PublishError
from tidings._base.model.log import TopicSpec
from tidings._core.packing.data_keys import DATA_KEYS, KeyIndex
from tidings.engines.conformance.support.waiting import until
from tidings.engines.kafka import key_segments


def settings_of(admin, topic):
    [answer] = admin.describe_configs([ConfigResource("topic", topic)]).values()
    return {name: entry.value for name, entry in answer.result().items()}


async def test_topics_keep_everything_unless_declared_otherwise(engine, admin, unique):
    specs = [
        TopicSpec(unique("log"), 1),
        TopicSpec(unique("state"), 1, compacted=True),
        TopicSpec(unique("brief"), 1, retention=90, compacted=True),
    ]
    assert await engine.ensure(specs) == specs
    log, state, brief = (settings_of(admin, spec.name) for spec in specs)
    assert (log["cleanup.policy"], log["retention.ms"], log["retention.bytes"]) == ("delete", "-1", "-1")
    assert state["cleanup.policy"] == brief["cleanup.policy"] == "compact"
    assert state["delete.retention.ms"] == "60566400000"  # The most that Confluent Cloud takes.
    assert brief["delete.retention.ms"] == "90000"


async def test_the_topic_of_data_keys_is_made_with_a_deadline_for_compaction(connect, url, admin, unique):
    prefix = unique("made") + "."
    await (await connect(f"{url}?prefix={prefix}")).ensure([DATA_KEYS])
    assert settings_of(admin, prefix + DATA_KEYS.name)["max.compaction.lag.ms"] == str(7 * 86_400_000)


async def test_an_erased_data_key_is_compacted_away_though_nothing_more_is_published(
    connect, url, admin, unique, monkeypatch
):
    monkeypatch.setattr(key_segments, "_CHECK_INTERVAL", 0.1)
    monkeypatch.setattr(key_segments, "_QUIET_FOR", 0.5)
    prefix = unique("quiet") + "."
    name, hasty = prefix + DATA_KEYS.name, {"segment.ms": "1", "max.compaction.lag.ms": "1"}
    admin.create_topics([NewTopic(name, 1, config={"cleanup.policy": "compact"} | hasty)])[name].result()
    engine = await connect(f"{url}?prefix={prefix}")
    await engine.ensure([DATA_KEYS])
    await append(engine, [outgoing(DATA_KEYS.name, value) for value in (b"secret", None)])

    async def is_gone():
        return not any(record.value for record in await read_all(engine, DATA_KEYS.name))

    await until(is_gone, interval=0.1)
    with closing(KeyIndex()) as index:
        for batch in await read_batches(engine, DATA_KEYS.name):
            index.apply(batch)
        assert index.erasures() == []


async def test_a_topic_that_someone_else_made_is_used_as_it_is(engine, admin, unique):
    admin.create_topics([NewTopic(unique("theirs"), 5)])[unique("theirs")].result()
    assert await engine.ensure([TopicSpec(unique("theirs"), 12)]) == [TopicSpec(unique("theirs"), 5, 7 * 86400)]


async def test_names_that_collide_on_kafka_are_refused_with_both_names(engine, unique):
    dotted, underscored = TopicSpec(unique("a.b"), 1), TopicSpec(unique("a_b"), 1)
    both = f"(?=.*{dotted.name.replace('.', '[.]')})(?=.*{underscored.name}).*'.' and '_'"
    with pytest.raises(ConfigurationError, match=both):
        await engine.ensure([dotted, underscored])
    await engine.ensure([dotted])
    with pytest.raises(ConfigurationError, match=both):
        await engine.ensure([underscored])


@pytest.mark.parametrize("option", ["replicas=3", "min_replicas=2"])
async def test_replicas_that_were_asked_for_are_never_quietly_reduced(connect, url, unique, option):
    engine = await connect(f"{url}?{option}")
    with pytest.raises(ConfigurationError, match=r"(?i)replication factor"):
        await engine.ensure([TopicSpec(unique("safe"), 1)])


async def test_no_operation_makes_a_topic_by_the_brokers_auto_creation(engine, admin, topic, unique):
    missing = unique("missing")
    refusal, offset = await engine.append([outgoing(missing), outgoing(topic)])
    assert (isinstance(refusal, PublishError), refusal.maybe_stored, offset) == (True, False, 0)
    for operation in (engine.locate(missing, "end"), engine.join("group", missing), engine.count(missing, {0: 0})):
        with pytest.raises(NotFound):
            await operation
    assert not (await engine.inspect("group", missing)).members
    assert missing not in admin.list_topics().topics


async def test_a_topic_that_someone_else_deletes_and_makes_again_is_usable(engine, connect, topic):
    await append(engine, [outgoing(topic, b"first life")] * 3)
    await read_all(engine, topic)
    other = await connect()
    await other.delete_topic(topic)
    await other.ensure([TopicSpec(topic, 2)])

    async def stored():
        return isinstance((await engine.append([outgoing(topic, b"second life")]))[0], int)

    await until(stored)
    assert {record.value for record in await read_all(engine, topic)} == {b"second life"}
