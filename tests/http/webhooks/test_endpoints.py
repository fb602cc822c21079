import asyncio
import base64
import json
import logging
import socket
import threading
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from uuid import uuid4

import pytest
import standardwebhooks
from aiohttp import web

from tests.http.webhooks.receiver import SECRET, Receiver, answering
from tidings import Admin, App, ConfigurationError, EntityTopic, NotFound, Retry, Topic
from tidings._http.webhooks.endpoints import dispatcher
from tidings._http.webhooks.endpoints.registry import Registry
from tidings._http.webhooks.endpoints.status import list_attempts, list_endpoints
from tidings._tools.contracts.asyncapi import asyncapi_document
from tidings.engines.conformance.support.processes import WorkerProcess
from tidings.engines.conformance.support.waiting import until
from tidings.testing import Harness
from tidings.webhooks import EVERYONE, Endpoints, InvalidEndpoint

KEY, NEW_KEY = "k" * 32, "n" * 32
DAY = 86400


@dataclass
class Order:
    customer: str
    id: str = "a"
    step: int = 0


orders = Topic("orders", Order, key="id", subject="{id}")
refunds = Topic("refunds", Order)


def shop(url=None, topics=(orders, refunds), app="shop", **options):
    app = App(app, url)
    options = {"owner": "customer", "key": KEY, "allow": ["127.0.0.1"]} | options
    return app, Endpoints(app, topics, name="customers", **options)


def own_shop(url, name, **options):
    """One with names of its own, for a server that tests share."""
    topic = Topic(name, Order, key="id")
    return topic, *shop(url, [topic], name, **options)


def worker_app(url, name):
    return own_shop(url, name, retry=Retry(attempts=1000, first=0.05, longest=0.05))[1]


def steps(receiver, path="/hook"):
    return [json.loads(call.body)["step"] for call in receiver.calls if call.path == path]


def is_signed(call, secret):
    try:
        standardwebhooks.Webhook(secret).verify(call.body, call.headers)
    except standardwebhooks.WebhookVerificationError:
        return False
    return True


class Switchable(Receiver):
    def __init__(self, status):
        super().__init__(self._respond)
        self.status, self.taken = status, []

    async def _respond(self, request, number):
        order = await request.json()
        if (status := self.status(order) if callable(self.status) else self.status) == 200:
            self.taken.append(order["step"])
        return web.Response(status=status)


async def test_an_endpoint_gets_its_owners_events_from_its_adding_on_even_if_no_worker_had_run(url):
    topic, app, endpoints = own_shop(url, f"t{uuid4().hex}")
    async with Receiver() as receiver, app:
        await endpoints.list("acme")
        await app.publish(topic, Order("acme", step=-1))
        await asyncio.sleep(0.01)  # Kafka's times are whole milliseconds.
        ours = await endpoints.add("acme", receiver.url)
        await endpoints.add("other", f"{receiver.url}/other")
        await app.publish_many(topic, [Order("acme" if step % 2 else "other", step=step) for step in range(20)])
        async with app.running():
            await until(lambda: len(receiver.calls) == 20)
            assert (steps(receiver), steps(receiver, "/hook/other")) == (list(range(1, 20, 2)), list(range(0, 20, 2)))
            assert all(is_signed(call, ours.secret) == (call.path == "/hook") for call in receiver.calls)

            assert await endpoints.resend("acme", ours.id, since=ours.created) == 10
            await until(lambda: len(receiver.calls) == 30)
        ids = [call.headers["webhook-id"] for call in receiver.calls if call.path == "/hook"]
        assert ids[:10] == ids[10:]
        attempts = await endpoints.attempts("acme", ours.id, limit=15)
        assert [(it.webhook_id, it.status) for it in attempts] == [(id, 200) for id in ids[::-1][:15]]


async def test_a_kill_loses_nothing_and_a_repeat_keeps_its_id(url, tmp_path):
    name, released = f"t{uuid4().hex}", asyncio.Event()
    topic, app, endpoints = own_shop(url, name)

    async def answer(request, number):
        if (await request.json())["step"] == 5:
            await released.wait()

    async with Receiver(answer) as receiver, app:
        await endpoints.add("acme", receiver.url)
        await app.publish_many(topic, [Order("acme", step=step) for step in range(10)])
        with WorkerProcess(tmp_path / "log", worker_app, url, name):
            await until(lambda: 5 in steps(receiver))
        released.set()
        async with app.running():
            await until(lambda: 9 in steps(receiver))
    assert list(dict.fromkeys(steps(receiver))) == list(range(10)) and steps(receiver).count(5) > 1
    assert len({call.headers["webhook-id"] for call in receiver.calls}) == 10


def briefly_leased_app(url, name):
    app = App(name, url, lease=3)
    Endpoints(app, Topic(name, Order, key="id"), name="customers", owner="customer", key=KEY, allow=["127.0.0.1"])
    return app


async def test_a_frozen_sender_that_wakes_sends_nothing_that_its_successor_has(url, tmp_path, between_writes):
    name, released = f"t{uuid4().hex}", asyncio.Event()
    topic, app, endpoints = own_shop(url, name)

    async def answer(request, number):
        if (await request.json())["step"] == 5:
            await released.wait()

    async with Receiver(answer) as receiver, app:
        await endpoints.add("acme", receiver.url)
        await app.publish_many(topic, [Order("acme", step=step) for step in range(10)])
        with WorkerProcess(tmp_path / "log", briefly_leased_app, url, name) as first:
            await until(lambda: 5 in steps(receiver))
            with between_writes():
                first.freeze()
            released.set()
            async with app.running():
                await until(lambda: 9 in steps(receiver))
                await app.publish(topic, Order("acme", step=10))
                await until(lambda: 10 in steps(receiver))
            before = len(receiver.calls)
            first.wake()
            await app.publish(topic, Order("acme", step=11))
            await until(lambda: 11 in steps(receiver))
    assert list(dict.fromkeys(steps(receiver))) == list(range(12))
    assert min(steps(receiver)[before:]) >= 9


async def test_endpoints_that_hang_or_fail_with_a_backlog_hold_back_no_other(url):
    topic, app, endpoints = own_shop(url, f"t{uuid4().hex}", timeout=200)
    released = asyncio.Event()

    async def hang(request, number):
        await released.wait()

    async with Receiver(hang) as hanging, Receiver(answering(500)) as dead, Receiver() as healthy, app.running():
        stuck = [await endpoints.add("big", it.url) for it in (hanging, dead)]
        await endpoints.add("small", healthy.url)
        await app.publish_many(topic, [Order("big", str(number)) for number in range(3000)])
        await until(lambda: len(hanging.calls) == 8 and len(dead.calls) >= 16)
        await app.publish_many(topic, [Order("small", str(number)) for number in range(50)])
        await until(lambda: len(healthy.calls) == 50)
        assert len(hanging.calls) == 8 and len(dead.calls) < 200

        async def waiting():
            return [it.waiting for it in await list_endpoints(app.admin, endpoints.name)]

        await until(lambda: equals(waiting, [3000, 3000, 0]), interval=0.2)
        for it in stuck:
            await endpoints.remove("big", it.id)
        released.set()


async def test_endpoints_that_hang_cannot_take_every_place(sqlite_url, monkeypatch):
    monkeypatch.setattr(dispatcher, "_CROWDED_REQUESTS", 10)
    app, endpoints = shop(sqlite_url, timeout=200)
    released = asyncio.Event()

    async def hang(request, number):
        await released.wait()

    async with Receiver(hang) as hanging, Receiver() as healthy, app.running():
        for owner, receiver in [*[("big", hanging)] * 4, ("small", healthy)]:
            await endpoints.add(owner, receiver.url)
        await app.publish_many(orders, [Order("big", str(number)) for number in range(20)])
        await until(lambda: len(hanging.calls) >= 10)
        await app.publish_many(orders, [Order("small", f"s{number}") for number in range(20)])
        await until(lambda: len(healthy.calls) == 20)
        assert len(hanging.calls) < 14
        released.set()


async def test_a_disabling_that_a_worker_did_not_live_to_announce_is_announced_by_the_next(sqlite_url, monkeypatch):
    app, endpoints = shop(sqlite_url)

    async def never_done(*arguments):
        pass

    async def announced():
        return [it async for it in app.admin.events(endpoints.disabled.name)]

    async def is_enabled():
        return (await endpoints.get("acme", id)).enabled

    async with Receiver(answering(410)) as gone, app:
        await app.admin.connection.ensure(endpoints.disabled)
        id = (await endpoints.add("acme", gone.url)).id
        await app.publish(orders, Order("acme"))
        with monkeypatch.context() as patch:
            patch.setattr(dispatcher.Dispatcher, "_announce", never_done)
            async with app.running():
                await until(lambda: equals(is_enabled, False))
        assert await announced() == []
        async with app.running():
            await until(announced)


async def test_a_transform_shapes_the_body_and_an_undecodable_event_reaches_nobody():
    app, endpoints = shop(format="cloudevent", transform=lambda order, message: {"step": order.step, "of": message.key})
    async with Receiver() as receiver, Harness(app) as harness:
        id = (await endpoints.add("acme", receiver.url)).id
        await app.admin.connection.write(orders.spec, b"b", b'{"customer": "acme", "step": "one"}')
        await harness.publish(orders, Order("acme", step=2))
        assert await endpoints.resend("acme", id, since="beginning") == 1
        assert len(await harness.dead_letters()) == 1
    assert [json.loads(call.body)["data"] for call in receiver.calls] == [{"step": 2, "of": "a"}] * 2


async def equals(function, expected):
    return await function() == expected


async def test_each_endpoint_has_its_own_filter_which_can_be_changed():
    app, endpoints = shop()
    async with Receiver() as receiver, Harness(app) as harness:
        first = await endpoints.add("acme", f"{receiver.url}/topic", topics=[refunds])
        await endpoints.add("acme", f"{receiver.url}/subject", subject="b*")
        await endpoints.add("acme", f"{receiver.url}/attribute", attributes={"rush": True})
        await harness.publish(orders, Order("acme", "b1", 1))
        await harness.publish(refunds, Order("acme", "a", 2), attributes={"rush": True})
        changed = await endpoints.change("acme", first.id, topics=None, subject="c", description="All of c")
        await harness.publish(orders, Order("acme", "c", 3))
        assert (await endpoints.list("acme"))[0] == changed and changed.description == "All of c"
    assert [steps(receiver, f"/hook/{it}") for it in ("topic", "subject", "attribute")] == [[2, 3], [1], [2]]
    assert {call.headers["tidings-type"] for call in receiver.calls} == {"orders", "refunds"}


async def test_the_owner_cannot_be_forgotten_and_another_owners_endpoint_is_missing():
    for owner in ({}, {"owner": None}, {"owner": {orders: "customer"}}, {"owner": "custmer"}):
        with pytest.raises(ConfigurationError, match=r"owner=|no field"):
            Endpoints(App("shop"), [orders, refunds], name="customers", **owner)
    app, endpoints = shop()
    async with Receiver() as receiver, Harness(app):
        id = (await endpoints.add("acme", receiver.url)).id
        for nobody in (None, "", True):
            with pytest.raises(InvalidEndpoint, match="owner"):
                await endpoints.add(nobody, receiver.url)
        for name in ("get", "change", "remove", "rotate_secret", "send_test", "attempts", "resend"):
            with pytest.raises(NotFound):
                await getattr(endpoints, name)("other", id, **({"since": 60} if name == "resend" else {}))
        assert await endpoints.list("other") == []


async def test_a_tombstone_is_sent_only_where_its_owner_is_known():
    accounts, carts = EntityTopic("accounts", Order, key="customer"), EntityTopic("carts", Order, key="id")
    owners = {accounts: "customer", carts: "customer", refunds: EVERYONE}
    app, endpoints = shop(topics=[accounts, carts, refunds], owner=owners, deletions={carts: False})
    async with Receiver() as receiver, Harness(app) as harness:
        await endpoints.add("acme", receiver.url)
        for topic, key in [(accounts, "acme"), (accounts, "other"), (carts, "acme")]:
            await app.delete(topic, key)
        await harness.settle()
        await harness.publish(refunds, Order("other"))
    sent = [(call.headers["tidings-type"], call.headers.get("tidings-deleted")) for call in receiver.calls]
    assert sent == [("accounts", "acme"), ("refunds", None)]


@pytest.mark.parametrize("options", [{}, {"deletions": True}, {"deletions": {orders: False}}])
def test_deletions_that_could_reach_no_owner_must_be_turned_off(options):
    with pytest.raises(ConfigurationError, match=r"'carts'.*deletions=False"):
        shop(topics=[orders, EntityTopic("carts", Order, key="id")], **options)


async def test_no_tombstone_is_sent_once_deletions_are_turned_off():
    prices = EntityTopic("prices", Order, key="id")
    app, endpoints = shop(topics=[prices], owner=EVERYONE, deletions=False)
    async with Receiver() as receiver, Harness(app) as harness:
        await endpoints.add("acme", receiver.url)
        await app.delete(prices, "a")
        await harness.publish(prices, Order("acme"))
    assert [call.headers.get("tidings-deleted") for call in receiver.calls] == [None]


async def test_a_failing_event_holds_only_its_key_through_a_restart_and_is_given_up_in_the_end():
    app, endpoints = shop(retry=Retry(attempts=3, first=10, longest=10))
    async with Switchable(lambda order: 500 if order["step"] == 1 else 200) as receiver, Harness(app) as harness:
        id = (await endpoints.add("acme", receiver.url)).id
        for key, step in [("a", 1), ("a", 2), ("b", 3)]:
            await harness.publish(orders, Order("acme", key, step))
        await harness.restart()
        assert steps(receiver) == [1, 3]
        await harness.advance(20)
        assert steps(receiver) == [1, 3, 1, 1, 2]
        attempts = [(it.number, it.status, it.given_up) for it in await endpoints.attempts("acme", id, limit=3)]
        assert attempts == [(1, 200, False), (3, 500, True), (2, 500, False)]


async def test_a_dead_endpoint_is_disabled_after_days_with_an_event_and_loses_nothing():
    app, endpoints = shop()
    async with Switchable(503) as receiver, Harness(app) as harness:
        id, began = (await endpoints.add("acme", receiver.url)).id, harness.now
        for step in (1, 2):
            await harness.publish(orders, Order("acme", step=step))
        await harness.advance(2 * DAY)
        await harness.restart()
        assert (await endpoints.get("acme", id)).enabled
        await harness.advance(3 * DAY)
        await harness.restart()
        [event] = await harness.published(endpoints.disabled)
        assert (event.id, event.owner, event.failing_since) == (id, "acme", began) and "503" in event.error
        assert not (await endpoints.get("acme", id)).enabled

        receiver.status, missed = 200, harness.now
        await harness.publish(orders, Order("acme", step=3))
        await endpoints.change("acme", id, enabled=True)
        await harness.settle()
        assert receiver.taken == [1, 2]
        assert await endpoints.resend("acme", id, since=missed) == 1
        await harness.settle()
        assert receiver.taken == [1, 2, 3] and (await endpoints.get("acme", id)).failing_since is None


async def test_an_event_that_alone_had_its_endpoint_disabled_does_not_do_so_again():
    app, endpoints = shop()
    async with Switchable(lambda order: 500 if order["step"] == 1 else 200) as receiver, Harness(app) as harness:
        id = (await endpoints.add("acme", receiver.url)).id
        for step in (1, 2):
            await harness.publish(orders, Order("acme", step=step))
        await harness.advance(5 * DAY)
        await endpoints.change("acme", id, enabled=True)
        await harness.advance(60)
        await harness.restart()
        await harness.advance(3600)
        assert receiver.taken == [2]


async def test_an_outage_is_probed_and_costs_no_event():
    app, endpoints = shop(retry=Retry(attempts=2, first=1))
    async with Switchable(500) as receiver, Harness(app) as harness:
        await endpoints.add("acme", receiver.url)
        await app.publish_many(orders, [Order("acme", str(step), step) for step in range(200)])
        await harness.advance(60)
        assert len(receiver.calls) < 60
        receiver.status = 200
        await harness.advance(10)
        assert sorted(receiver.taken) == list(range(200))


async def test_410_disables_at_once_and_429_quiets_the_endpoint():
    app, endpoints = shop()
    async with (
        Receiver(answering(410)) as gone,
        Receiver(answering(429, 200, retry_after="30")) as busy,
        Harness(app) as harness,
    ):
        id = (await endpoints.add("acme", gone.url)).id
        await endpoints.add("acme", busy.url)
        for key in "ab":
            await harness.publish(orders, Order("acme", key))
        await harness.advance(29)
        assert (len(gone.calls), len(busy.calls)) == (1, 1)
        await harness.advance(1)
        assert (len(gone.calls), len(busy.calls)) == (1, 3)
        assert [it.id for it in await harness.published(endpoints.disabled)] == [id]


async def test_a_new_url_gets_what_waits_and_a_removal_leaves_nothing():
    app, endpoints = shop()
    async with Receiver(answering(500)) as dead, Receiver() as new, Harness(app) as harness:
        moved, removed = [await endpoints.add("acme", dead.url) for _ in range(2)]
        await harness.publish(orders, Order("acme"))
        await endpoints.change("acme", moved.id, url=new.url)
        await endpoints.remove("acme", removed.id)
        await harness.advance(DAY)
        assert (len(dead.calls), len(new.calls)) == (2, 1)
        stored = {it.key: it.data async for it in app.admin.events("tidings.deliveries.shop.customers")}
        assert stored and not any(stored.values())


async def test_an_old_secret_signs_beside_the_new_one_for_its_overlap():
    app, endpoints = shop()
    async with Receiver() as receiver, Harness(app, now=datetime.now(UTC) - timedelta(seconds=30)) as harness:
        id = (await endpoints.add("acme", receiver.url, secret=SECRET)).id
        new = await endpoints.rotate_secret("acme", id, overlap=60)
        await harness.publish(orders, Order("acme"))
        await harness.advance(60)
        assert (await endpoints.send_test("acme", id)).status == 200
    assert [(is_signed(it, SECRET), is_signed(it, new)) for it in receiver.calls] == [(True, True), (False, True)]


async def test_no_secret_is_stored_logged_or_listed_and_the_key_can_be_changed(sqlite_url, tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "tidings")
    app, endpoints = shop(sqlite_url)
    async with Receiver(answering(500)) as receiver:
        async with app.running():
            added = await endpoints.add("acme", f"http://me:passw0rd@127.0.0.1:{receiver.port}/t0kenpath")
            secrets = [added.secret, await endpoints.rotate_secret("acme", added.id)]
            await app.publish(orders, Order("acme"))
            shown = [added, await until(lambda: endpoints.attempts("acme", added.id)), await endpoints.list("acme")]
            assert added.url == shown[2][0].url == f"http://127.0.0.1:{receiver.port}/t0kenpath"
        async with Admin.open(sqlite_url) as admin:
            shown += [await list_endpoints(admin), await list_attempts(admin, "shop.customers", added.id)]
        assert shown[3][0].waiting == 1 and shown[4][0].status == 500

        with pytest.raises(ConfigurationError, match="another key") as refusal:
            async with shop(sqlite_url, key=NEW_KEY)[0].running():
                pass
        app, endpoints = shop(sqlite_url, key=[NEW_KEY, KEY])
        async with app:
            assert (await endpoints.reencrypt(), await endpoints.reencrypt()) == (1, 0)
        app, endpoints = shop(sqlite_url, key=NEW_KEY)
        async with app:
            await endpoints.send_test("acme", added.id)
        assert all(is_signed(receiver.calls[-1], secret) for secret in secrets)
    everything = b"".join(it.read_bytes() for it in tmp_path.rglob("*") if it.is_file())
    assert added.id.encode() in everything
    everything += f"{shown} {caplog.text} {refusal.value}".encode()
    texts = [it.removeprefix("whsec_") for it in secrets]
    hidden = [*map(str.encode, [*texts, KEY, NEW_KEY, "passw0rd", "t0kenpath"]), *map(base64.b64decode, texts)]
    assert [it for it in hidden if it in everything] == []


async def stored_parts(app, name):
    latest = {it.key.decode(): it.data async for it in app.admin.events(f"tidings.endpoints.{name}.customers")}
    return sorted(key.split("/")[1] for key, data in latest.items() if data and key.startswith("ep_"))


async def test_reencrypting_leaves_nothing_of_an_endpoint_that_is_removed_meanwhile(url, monkeypatch):
    name, rewrite = f"t{uuid4().hex}", Registry.rewrite
    (_, old_app, old), (_, app, endpoints) = own_shop(url, name), own_shop(url, name, key=[NEW_KEY, KEY])

    async def overtaken(registry, editions):
        for id in editions:
            await old.remove("acme", id)
        await rewrite(registry, editions)

    monkeypatch.setattr(Registry, "rewrite", overtaken)
    async with old_app, app:
        await old.add("acme", "http://127.0.0.1/never-called")
        assert await endpoints.reencrypt() == 1
        assert (await endpoints.list("acme"), await stored_parts(app, name)) == ([], [])


async def test_reencrypting_undoes_no_change_that_another_process_makes_meanwhile(url, monkeypatch):
    name = f"t{uuid4().hex}"
    (_, old_app, old), (_, app, endpoints) = own_shop(url, name), own_shop(url, name, key=[NEW_KEY, KEY])
    (_, other_app, other), secrets = own_shop(url, name, key=[NEW_KEY, KEY]), []
    rewrite = Registry.rewrite

    async def overtaken(registry, *arguments):
        if not secrets:
            secrets.append(await other.rotate_secret("acme", added.id))
            await other.change("acme", added.id, url=f"{receiver.url}/moved")
        return await rewrite(registry, *arguments)

    monkeypatch.setattr(Registry, "rewrite", overtaken)
    async with Receiver() as receiver, old_app, app, other_app:
        added = await old.add("acme", receiver.url)
        await endpoints.reencrypt()
        _, new_app, new = own_shop(url, name, key=NEW_KEY)
        async with new_app:
            await new.send_test("acme", added.id)
        assert await stored_parts(app, name) == ["address", "description", "filter", "identity", "secrets", "switch"]
    [call] = receiver.calls
    assert (call.path, is_signed(call, secrets[0]), is_signed(call, added.secret)) == ("/hook/moved", True, True)


async def test_the_key_is_needed_to_run_but_not_to_describe_or_to_test(sqlite_url, monkeypatch):
    monkeypatch.delenv("TIDINGS_ENDPOINTS_KEY", raising=False)
    app, _ = shop(sqlite_url, key=None)
    operations = asyncapi_document(app)["operations"]
    assert {"shop.customers.orders", "publish.shop.customers.disabled"} <= operations.keys()
    with pytest.raises(ConfigurationError, match="TIDINGS_ENDPOINTS_KEY"):
        async with app.running():
            pass
    async with Harness(app) as harness:
        assert {it.topic for it in await harness.admin.subscriptions()} == {"orders", "refunds"}


@pytest.fixture
def names(monkeypatch):
    """A resolver in which every name under .test is this machine. That of slow.test answers when it is told to."""
    real, released = socket.getaddrinfo, threading.Event()

    def resolve(host, *rest, **more):
        if host.endswith("slow.test"):
            released.wait()
        return real("127.0.0.1" if host.endswith(".test") else host, *rest, **more)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    yield released
    released.set()


async def test_a_name_that_resolves_to_loopback_is_not_connected_to(names):
    app, endpoints = shop(allow=())
    async with Receiver() as receiver, Harness(app) as harness:
        with pytest.raises(InvalidEndpoint, match="public"):
            await endpoints.add("acme", receiver.url)
        id = (await endpoints.add("acme", f"http://customer.test:{receiver.port}/")).id
        await harness.publish(orders, Order("acme"))
        await endpoints.send_test("acme", id)
        assert ["not a public one" in it.error for it in await endpoints.attempts("acme", id)] == [True, True]
    assert receiver.calls == []


async def test_neither_a_redirect_nor_a_proxy_in_the_environment_is_followed(monkeypatch):
    app, endpoints = shop()
    async with Receiver() as inner, Receiver(answering(307, location=inner.url)) as outer, Harness(app):
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{inner.port}")
        monkeypatch.setenv("no_proxy", "")
        attempt = await endpoints.send_test("acme", (await endpoints.add("acme", outer.url)).id)
    assert (attempt.status, len(outer.calls), inner.calls) == (307, 1, [])


async def test_names_that_are_slow_to_resolve_hold_back_no_other(sqlite_url, names):
    app, endpoints = shop(sqlite_url, timeout=200)
    async with Receiver() as receiver, app.running():
        for host in [*(f"{number}.slow.test" for number in range(40)), "quick.test"]:
            await endpoints.add("acme", f"http://{host}:{receiver.port}/")
        await app.publish(orders, Order("acme"))
        await until(lambda: receiver.calls)
        names.set()
        await until(lambda: len(receiver.calls) == 41)


async def test_a_renamed_app_keeps_its_endpoints(sqlite_url):
    async with Receiver() as receiver:
        app, endpoints = shop(sqlite_url)
        async with app.running():
            await endpoints.add("acme", receiver.url)

        def renamed(**options):
            app = App("store", sqlite_url, renamed_from="shop")
            Endpoints(app, orders, name="customers", owner="customer", key=KEY, allow="127.0.0.1", **options)
            return app

        with pytest.raises(ConfigurationError, match="stored_as"):
            async with renamed().running():
                pass
        async with renamed(stored_as="shop.customers") as app:
            await app.publish(orders, Order("acme"))
            async with app.running():
                await until(lambda: receiver.calls)


def test_the_blocking_methods_need_no_event_loop(sqlite_url):
    app, endpoints = shop(sqlite_url)
    try:
        id = endpoints.sync.add(7, "http://127.0.0.1/never-called").id
        assert not endpoints.sync.change("7", id, enabled=False).enabled
        for bad in ({"topics": ["nope"]}, {"topics": []}, {"subject": ""}, {"attributes": 3}, {"secret": "x"}):
            with pytest.raises(InvalidEndpoint):
                endpoints.sync.change(7, id, **bad)
        endpoints.sync.remove(7, id)
        assert endpoints.sync.list(7) == []
    finally:
        app.sync.close()
