"""The verifier of Amazon SNS's HTTP deliveries, which are signed under a certificate that SNS serves."""

import logging
import re
from collections.abc import Collection
from datetime import datetime
from functools import partial
from typing import Literal

import msgspec
from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import padding, rsa
from starlette.responses import Response

from tidings._http.gateway.deliveries import Delivery, WebhookRequest, refusal
from tidings._http.gateway.problems import Problem
from tidings._http.gateway.providers import checked_url, fetch, unavailable
from tidings._http.gateway.signatures import TOLERANCE
from tidings.extend import ConfigurationError, SingleFlight, Throttle

log = logging.getLogger("tidings.gateway")

CERTIFICATE = re.compile(r"/[\w-]{1,200}\.pem", re.ASCII)
CONFIRMATION = re.compile(r"/\?Action=ConfirmSubscription(&(TopicArn|Token)=[\w:%.-]+){2}", re.ASCII)

_ARN = re.compile(r"arn:(aws|aws-cn|aws-us-gov):sns:([a-z]{2}(?:-[a-z]+)+-\d+):\d{12}:[\w.-]{1,256}", re.ASCII)
_CERTIFICATES_KEPT = 32
# SNS retries for an hour at most, and gateways remember an id for a day. An older message could be stored twice.
_OLDEST_HOURS = 23


class _Attribute(msgspec.Struct, rename="pascal"):
    """A message attribute. A binary one is in base64."""

    value: str


class _Message(msgspec.Struct, rename="pascal"):
    """The body of a delivery."""

    type: Literal["Notification", "SubscriptionConfirmation", "UnsubscribeConfirmation"]
    message_id: str
    topic_arn: str
    message: str
    timestamp: str
    signature_version: Literal["1", "2"]
    signature: bytes
    certificate_url: str = msgspec.field(name="SigningCertURL")
    subscribe_url: str | None = msgspec.field(name="SubscribeURL", default=None)
    subject: str | None = None
    token: str | None = None
    message_attributes: dict[str, _Attribute] = {}

    def published_at(self) -> float:
        try:
            return datetime.fromisoformat(self.timestamp).timestamp()
        except ValueError:
            raise refusal("the message's Timestamp is not a time") from None

    def signed_text(self) -> bytes:
        members = {"Message": self.message, "MessageId": self.message_id, "Timestamp": self.timestamp}
        members |= {"TopicArn": self.topic_arn, "Type": self.type}
        confirming = {"SubscribeURL": self.subscribe_url, "Token": self.token}
        optional = {"Subject": self.subject} if self.type == "Notification" else confirming
        members |= {name: value for name, value in optional.items() if value is not None}
        return "".join(f"{name}\n{value}\n" for name, value in sorted(members.items())).encode()


class Sns:
    """A verifier of the deliveries of some SNS topics, which also confirms their subscriptions.

    topic_arn: one or several. SNS signs for every account alike, so anyone could subscribe you to a topic of theirs.
    endpoint: the address of a stand-in for SNS in tests. Nothing is then fetched from anywhere else.
    """

    def __init__(self, topic_arn: str | Collection[str], *, endpoint: str | None = None) -> None:
        arns = topic_arn if isinstance(topic_arn, list | tuple | set | frozenset) and topic_arn else [topic_arn]
        self._origins = {arn: origin_of(arn) for arn in map(str, arns)}
        self._endpoint = None if endpoint is None else checked_url(endpoint, "Sns's endpoint").rstrip("/")
        self._certificates: dict[str, x509.Certificate] = {}
        self._loading = SingleFlight()
        self._loads = Throttle(10, period=10)  # Anyone can name a certificate that we lack.

    async def verify(self, request: WebhookRequest) -> Delivery | Response:
        """Refuse the request unless SNS signed it, and lately."""
        if request.headers.get("x-amz-sns-rawdelivery") == "true":
            raise refusal("a raw delivery has no signature: turn off raw message delivery for the subscription")
        try:
            message = msgspec.json.decode(await request.body(), type=_Message)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            raise refusal("this is no SNS message with a signature of version 1 or 2") from None
        if message.topic_arn not in self._origins:
            raise refusal("the message is from another SNS topic than those that this path takes")
        await self._check_signature(message, request.now)
        if request.now - message.published_at() > _OLDEST_HOURS * 3600:
            raise refusal(f"the message was published over {_OLDEST_HOURS} hours ago, so it may be a replay")
        if message.type == "Notification":
            attributes = {name: it.value for name, it in message.message_attributes.items()}
            attributes |= {"snssubject": message.subject} if message.subject else {}
            content_type = attributes.pop("content-type", None)
            data = message.message.encode()
            return Delivery(message.message_id, attributes=attributes, data=data, content_type=content_type)
        if message.type == "SubscriptionConfirmation":
            await fetch(self._trusted(message, message.subscribe_url, CONFIRMATION), "the subscription's confirmation")
            log.info("the gateway has confirmed its subscription to %s", message.topic_arn)
        else:
            log.warning("the gateway is no longer subscribed to %s", message.topic_arn)
        return Response()

    async def _check_signature(self, message: _Message, now: float) -> None:
        url = self._trusted(message, message.certificate_url, CERTIFICATE)
        certificate = self._certificates.get(url) or await self._loading.join(url, partial(self._load, url))
        start, end = certificate.not_valid_before_utc.timestamp(), certificate.not_valid_after_utc.timestamp()
        if not start - TOLERANCE <= now <= end + TOLERANCE:
            raise refusal("the signing certificate has expired, or is not valid yet")
        digest = hashes.SHA1() if message.signature_version == "1" else hashes.SHA256()
        try:
            if not isinstance(key := certificate.public_key(), rsa.RSAPublicKey):
                raise InvalidSignature
            key.verify(message.signature, message.signed_text(), padding.PKCS1v15(), digest)
        except InvalidSignature:
            raise refusal("the signature does not match the message") from None

    def _trusted(self, message: _Message, url: str | None, form: re.Pattern[str]) -> str:
        if trusted := url_to_fetch(url or "", form, self._origins[message.topic_arn], self._endpoint):
            return trusted
        raise refusal("the message names a URL that is not one of SNS in the topic's region")

    async def _load(self, url: str) -> x509.Certificate:
        if not self._loads.allows():
            raise Problem(503, "the gateway has fetched too many certificates; try again", retry_after=10)
        try:
            certificate = x509.load_pem_x509_certificate(await fetch(url, "SNS's certificate"))
        except ValueError:
            raise unavailable("SNS's certificate", "its URL: the answer is no certificate") from None
        if len(self._certificates) >= _CERTIFICATES_KEPT:
            del self._certificates[next(iter(self._certificates))]
        self._certificates[url] = certificate
        return certificate


def origin_of(arn: str) -> str:
    """The address of SNS in a topic's region. A pattern for any region would also fit hosts of S3 buckets."""
    if not (found := _ARN.fullmatch(arn)):
        raise ConfigurationError("Sns takes a topic's ARN, such as arn:aws:sns:eu-west-1:123456789012:orders")
    return f"https://sns.{found[2]}.amazonaws.com{'.cn' if found[1] == 'aws-cn' else ''}"


def url_to_fetch(url: str, form: re.Pattern[str], origin: str, endpoint: str | None = None) -> str | None:
    """Where to get what a message names. None unless that is at the origin or the endpoint, and has this form."""
    for start in filter(None, (origin, endpoint)):
        if url.startswith(start) and form.fullmatch(rest := url[len(start) :]):
            return (endpoint or origin) + rest
    return None
