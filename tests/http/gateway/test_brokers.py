"""Pub/Sub's pushes and SNS's deliveries, with a stand-in on loopback that serves their keys."""

import base64
import json
from datetime import UTC, datetime, timedelta

import jwt
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from tests.http.gateway.shop import Order, cloudevent, orders_topic
from tests.http.gateway.test_senders import THEN, deliver, documents, statuses
from tidings import ConfigurationError
from tidings._http.gateway.sns import CERTIFICATE, CONFIRMATION, origin_of, url_to_fetch
from tidings.gateway import PubSub, Sns

ACCOUNT, AUDIENCE = "push@project.example", "https://shop.example/in"
ARN = "arn:aws:sns:eu-west-1:123456789012:orders"
orders = orders_topic(partitions=1)


@pytest.fixture(scope="module")
def keys():
    return [rsa.generate_private_key(65537, 2048) for _ in range(2)]


@pytest.fixture
async def provider(keys):
    """It answers each path with the next of its `pages`, and then always with the last."""

    async def answer(request):
        server.asked.append(request.raw_path)
        pages = server.pages.get(request.path, [404])
        page = pages.pop(0) if len(pages) > 1 else pages[0]
        if isinstance(page, int):
            return web.Response(status=page, headers={"location": "/signing.pem"})
        return web.Response(body=page)

    app = web.Application()
    app.router.add_get("/{path:.*}", answer)
    async with TestServer(app, host="127.0.0.1") as server:
        server.origin, server.asked = f"http://127.0.0.1:{server.port}", []
        server.pages = {"/keys": [key_set(keys[0], "k0")], "/signing.pem": [certificate(keys[0])], "/": [b"<ok/>"]}
        yield server


def key_set(key, id):
    return json.dumps({"keys": [jwt.algorithms.RSAAlgorithm.to_jwk(key.public_key(), True) | {"kid": id}]}).encode()


def certificate(key, days=2):
    name, start = x509.Name.from_rfc4514_string("CN=sns"), datetime.fromtimestamp(THEN, UTC) - timedelta(1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, start, start + timedelta(days))
    return builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


def push(key, data=b'{"id": "a"}', kid="k0", algorithm="RS256", claims=None, subscription="s", **message):
    usual = {"iss": "https://accounts.google.com", "aud": AUDIENCE, "iat": THEN - 9, "exp": THEN + 3600}
    token = jwt.encode(
        usual | {"email": ACCOUNT, "email_verified": True} | (claims or {}), key, algorithm, {"kid": kid}
    )
    message = {"messageId": "1", "data": base64.b64encode(data).decode()} | message
    return {"json": {"message": message, "subscription": subscription}, "headers": {"authorization": f"Bearer {token}"}}


def pubsub(provider):
    return PubSub(audience=AUDIENCE, service_account=ACCOUNT, keys_url=f"{provider.origin}/keys")


async def test_a_push_is_stored_once_as_its_message_with_its_key_and_attributes(provider, keys):
    first = push(keys[0], orderingKey="k", attributes={"Region": "eu", "id": "theirs", "tidingskey": "x"})
    again = first | {"json": first["json"] | {"deliveryAttempt": 2}}
    unwrapped = first["headers"] | {"x-goog-pubsub-message-id": "2", "x-goog-pubsub-subscription-name": "s"}
    requests = first, again, push(keys[0], subscription="t"), {"content": '{"id": "b"}', "headers": unwrapped}
    answers, events = await deliver(pubsub(provider), *requests)
    assert statuses(answers) == [202] * 4 and provider.asked == ["/keys"]
    assert [(event.id, event.key, json.loads(event.data)["id"]) for event in events] == [
        ("s/1", b"k", "a"),
        ("t/1", None, "a"),
        ("s/2", None, "b"),
    ]
    assert events[0].attributes["region"] == "eu" and "tidingskey" not in events[0].attributes


async def test_a_cloudevent_in_either_mode_is_known_by_its_own_id(provider, keys):
    event = cloudevent({"id": "a"}, traceparent="00-1")
    binary = {f"ce-{name}": value for name, value in event.items() if name != "data"}
    requests = push(keys[0], attributes=binary), push(keys[0], json.dumps(event).encode(), messageId="2")
    for request in requests:
        _, [stored] = await deliver(pubsub(provider), request, topic=orders)
        assert (orders.codec.decode(stored.data), stored.key) == (Order("a"), b"a")
        assert (stored.attributes["originid"], stored.attributes["traceparent"]) == ("1", "00-1")
    assert len((await deliver(pubsub(provider), *requests, topic=orders))[1]) == 1


async def test_a_message_that_is_unreadable_or_too_large_is_acknowledged_and_kept(provider, keys):
    requests = push(keys[0], b"\xff"), push(keys[0], b"x" * 5_000_000, messageId="2")
    answers, events = await deliver(pubsub(provider), *requests, topic=orders)
    assert statuses(answers) == [202, 202] and events[0].data == b"\xff" and "oversize" in events[1].attributes


async def test_only_a_token_of_google_for_this_audience_and_account_admits_a_push(provider, keys):
    claims = [{"aud": "other"}, {"iss": "other"}, {"email": "a@b"}, {"email_verified": False}, {"exp": THEN - 61}]
    requests = [push(keys[0], claims=each) for each in claims]
    requests += [push(keys[1]), push(None, algorithm="none"), push("k" * 32, algorithm="HS256")]
    requests += [push(keys[0]) | {"headers": headers} for headers in ({}, {"authorization": "Bearer x.y.z"})]
    answers, events = await deliver(pubsub(provider), *requests)
    assert (statuses(answers), events) == ([401] * len(requests), [])


async def test_keys_are_fetched_again_after_a_failure_and_when_they_are_rotated(provider, keys):
    provider.pages["/keys"] = [500, b"[]", key_set(keys[0], "k0"), key_set(keys[1], "k1")]
    answers, _ = await deliver(pubsub(provider), *[push(keys[0])] * 3, push(keys[1], kid="k1"))
    assert statuses(answers) == [503, 503, 202, 202]


def from_sns(provider, key, version="2", after=None, **members):
    members = {"Type": "Notification", "MessageId": "m1", "TopicArn": ARN, "Message": '{"id": "ä\\n"}'} | members
    members.setdefault("Timestamp", "2021-02-25T15:02:10.000Z")
    text = "".join(f"{name}\n{value}\n" for name, value in sorted(members.items())).encode()
    signature = key.sign(text, padding.PKCS1v15(), hashes.SHA1() if version == "1" else hashes.SHA256())
    members |= {"SignatureVersion": version, "Signature": base64.b64encode(signature).decode()}
    members |= {"SigningCertURL": f"{provider.origin}/signing.pem"} | (after or {})
    return {"content": json.dumps(members), "headers": {"content-type": "text/plain; charset=UTF-8"}}


async def test_a_notification_of_either_signature_version_is_stored_once_as_its_message(provider, keys):
    attributes = {"MessageAttributes": {"region": {"Type": "String", "Value": "eu"}}}
    first = from_sns(provider, keys[0], "1", attributes, Subject="Hello")
    second = from_sns(provider, keys[0], "2", {"Subject": None}, MessageId="m2")
    answers, events = await deliver(Sns(ARN, endpoint=provider.origin), first, first, second, topic=orders)
    assert statuses(answers) == [202] * 3 and provider.asked == ["/signing.pem"]
    assert [(it.id, orders.codec.decode(it.data)) for it in events] == [("m1", Order("ä\n")), ("m2", Order("ä\n"))]
    assert (events[0].attributes["region"], events[0].attributes["snssubject"]) == ("eu", "Hello")


async def test_only_what_sns_signed_for_this_topic_is_taken(provider, keys):
    provider.pages |= {"/old.pem": [certificate(keys[0], days=0.5)], "/moved.pem": [302]}
    answers, events = await deliver(
        Sns(ARN, endpoint=provider.origin),
        from_sns(provider, keys[1]),
        from_sns(provider, keys[0], TopicArn=ARN + "2"),
        from_sns(provider, keys[0], after={"Message": "{}"}),
        from_sns(provider, keys[0], after={"Subject": "added"}),
        from_sns(provider, keys[0], "3"),
        {"content": "{}", "headers": {"x-amz-sns-rawdelivery": "true"}},
        *(from_sns(provider, keys[0], after={"SigningCertURL": provider.origin + it}) for it in ("/old.pem", "/keys")),
        from_sns(provider, keys[0], after={"SigningCertURL": f"{provider.origin}/moved.pem"}),
    )
    assert (statuses(answers), events) == ([401] * 8 + [503], [])
    assert provider.asked == ["/signing.pem", "/old.pem", "/moved.pem"]


async def test_a_notification_is_refused_before_its_id_would_be_forgotten(provider, keys):
    times = {"retried": "2021-02-25T13:00:00.000Z", "replayed": "2021-02-24T15:30:00.000Z", "undated": "lately"}
    requests = [from_sns(provider, keys[0], MessageId=id, Timestamp=time) for id, time in times.items()]
    answers, events = await deliver(Sns(ARN, endpoint=provider.origin), *requests, topic=orders)
    assert (statuses(answers), [it.id for it in events]) == ([202, 401, 401], ["retried"])


async def test_a_subscription_is_confirmed_only_if_sns_asks_it_for_this_topic(provider, keys):
    target = f"/?Action=ConfirmSubscription&TopicArn={ARN}&Token=t1"
    asks = {"Type": "SubscriptionConfirmation", "Token": "t1", "SubscribeURL": provider.origin + target}
    answers, events = await deliver(
        Sns([ARN], endpoint=provider.origin),
        from_sns(provider, keys[1], **asks),
        from_sns(provider, keys[0], **asks, TopicArn=ARN + "2"),
        from_sns(provider, keys[0], **asks | {"Type": "UnsubscribeConfirmation"}),
        from_sns(provider, keys[0], **asks),
        topic=documents,
    )
    assert (statuses(answers), events, provider.asked) == ([401, 401, 200, 200], [], ["/signing.pem", target])


def test_only_urls_of_sns_in_the_topics_region_would_be_fetched():
    origin = origin_of(ARN)
    assert origin == "https://sns.eu-west-1.amazonaws.com"
    assert origin_of(ARN.replace("aws", "aws-cn")).endswith(".amazonaws.com.cn")
    for form, rest in [(CERTIFICATE, "/a-1.pem"), (CONFIRMATION, "/?Action=ConfirmSubscription&TopicArn=a:b&Token=1")]:
        assert url_to_fetch(origin + rest, form, origin) == origin + rest
        assert url_to_fetch(origin + rest, form, origin, "http://stand-in") == "http://stand-in" + rest
        starts = [origin + it for it in (".example", "@other.example", ":8443", "\\@other.example", "/..", "/")]
        starts += [origin.replace("https", "http"), origin.replace("eu-west-1", "s3"), "https://other.example", ""]
        urls = [start + rest for start in starts] + [origin + rest + end for end in ("\n", "#", "&Action=Publish")]
        assert [url for url in urls if url_to_fetch(url, form, origin)] == []


def test_a_verifier_that_would_take_anyones_messages_is_refused():
    for arn in ("", None, [], "orders", "arn:aws:sns:s3:123456789012:orders", "arn:aws:sns:*:*:*"):
        with pytest.raises(ConfigurationError):
            Sns(arn)
    with pytest.raises(ConfigurationError):
        PubSub(audience=AUDIENCE, service_account="")
