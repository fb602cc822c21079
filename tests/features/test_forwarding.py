"""Forwarding between entity topics."""

from dataclasses import dataclass

import pytest

from tidings import App, ConfigurationError, EntityTopic, Topic
from tidings._base.model.outgoing_records import tombstone_record
from tidings._base.model.sequence import Version
from tidings.testing import Harness


@dataclass
class Customer:
    id: int
    region: str
    agent: int = 0


CUSTOMERS = EntityTopic("customers", Customer, key="id", subject="{region}", partitions=1)
COPIES = EntityTopic("copies", Customer, key="id", partitions=1)
FILTERS = [{"subject": "eu"}, {"attributes": {"region": "eu"}}, {"where": lambda customer: customer.region == "eu"}]


async def move_one_and_delete_another(app, harness):
    for customer in (Customer(1, "eu"), Customer(2, "eu"), Customer(3, "eu"), Customer(2, "us")):
        await harness.publish(CUSTOMERS, customer, attributes={"region": customer.region})
    await app.delete(CUSTOMERS, 3)
    await harness.settle()


@pytest.mark.parametrize("options", FILTERS)
def test_a_filter_between_entity_topics_needs_a_choice_about_deletions(options):
    with pytest.raises(ConfigurationError, match="choose deletions=True or deletions=False"):
        App("shop").forward(CUSTOMERS, COPIES, name="eu", **options)


@pytest.mark.parametrize("options", FILTERS)
@pytest.mark.parametrize(("deletions", "kept"), [(True, {"1"}), (False, {"1", "2", "3"})])
async def test_an_entity_that_stops_passing_goes_unless_no_deletions_are_wanted(options, deletions, kept):
    app = App("shop")
    app.forward(CUSTOMERS, COPIES, name="eu", deletions=deletions, **options)
    copies = app.table(COPIES)
    async with Harness(app) as harness:
        await move_one_and_delete_another(app, harness)
        assert set(copies) == kept
        assert {customer.region for customer in copies.values()} == {"eu"}


@pytest.mark.parametrize("second", [{"subject": "us", "deletions": True}, {"subject": "us", "deletions": False}, {}])
def test_no_forward_is_declared_whose_copies_another_would_delete(second):
    (app := App("shop")).forward(CUSTOMERS, COPIES, name="eu", subject="eu", deletions=True)
    app.forward(CUSTOMERS, EntityTopic("americans", Customer, key="id"), name="elsewhere", **second)
    with pytest.raises(ConfigurationError, match="twice"):
        app.forward(CUSTOMERS, COPIES, name="us", **second)


@pytest.mark.parametrize(("source", "target"), [(CUSTOMERS, Topic("log", Customer)), (Topic("log", Customer), COPIES)])
def test_deletions_need_two_entity_topics(source, target):
    with pytest.raises(ConfigurationError, match="two entity topics"):
        App("shop").forward(source, target, name="copy", deletions=True)


async def test_a_copy_under_another_key_is_refused_since_a_deletion_would_miss_it():
    app, by_agent = App("shop"), EntityTopic("agents", Customer, key="agent", partitions=1)
    app.forward(CUSTOMERS, by_agent, name="deleting")
    app.forward(CUSTOMERS, by_agent, name="keeping", deletions=False)
    async with Harness(app) as harness:
        await harness.publish(CUSTOMERS, Customer(1, "eu", agent=2))
        [letter] = await harness.dead_letters("shop.deleting")
        assert "key '2'" in letter.error and "deletions=False" in letter.error
        assert await harness.published(by_agent) == [Customer(1, "eu", agent=2)]


async def test_a_stale_version_neither_brings_back_a_forwarded_entity_nor_deletes_it():
    app = App("shop")
    app.forward(CUSTOMERS, COPIES, name="copy")
    copies = app.table(COPIES)

    async def relay(key, number, exists):
        version = Version("0123456789abcdef", number).attributes()
        if exists:
            await app.publish(CUSTOMERS, Customer(key, "eu"), attributes=version)
        else:
            tombstone = tombstone_record(CUSTOMERS, key, "shop", 0)
            tombstone.attributes |= version
            await app._core.connections.current().publish(CUSTOMERS, tombstone)

    async with Harness(app) as harness:
        for change in [(1, 2, False), (1, 1, True), (2, 4, True), (2, 3, False)]:
            await relay(*change)
        await harness.settle()
        assert set(copies) == {"2"}


async def test_erasable_events_are_forwarded_only_to_an_erasable_topic_or_through_a_function():
    app, people = App("shop"), Topic("people", Customer, key="id", erasable=True)
    private, regions = Topic("private", Customer, key="id", erasable=True), Topic("regions", str)
    with pytest.raises(ConfigurationError, match=r"'people' to 'copies'.*erasable=True"):
        app.forward(people, COPIES, name="clear")
    app.forward(people, private, name="private")
    app.forward(people, regions, lambda customer: customer.region, name="regions")
    async with Harness(app) as harness:
        await harness.publish(people, Customer(1, "eu"))
        assert (await harness.published(private), await harness.published(regions)) == ([Customer(1, "eu")], ["eu"])


async def test_a_forward_makes_no_clear_copy_from_a_topic_that_only_its_publisher_declares_erasable():
    app = App("shop")
    app.forward(CUSTOMERS, COPIES, name="copy")
    async with Harness(app) as harness:
        await harness.publish(EntityTopic("customers", Customer, key="id", erasable=True), Customer(1, "eu"))
        [letter] = await harness.dead_letters("shop.copy")
        assert "erasable=True" in letter.error and await harness.published(COPIES) == []
        await app.publish_many(EntityTopic("copies", Customer, key="id", erasable=True), [])
        await harness.admin.redrive("shop.copy")
        await harness.settle()
        assert await harness.published(COPIES) == [Customer(1, "eu")]
