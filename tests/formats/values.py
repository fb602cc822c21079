"""The values of which samples are made, by the name of their `Format`.

Give neighbouring fields different values, and each field one that is not its default.
"""

from tidings._base.model import sequence
from tidings._base.model.delays import Cancellation, Delayed, Due
from tidings._base.model.log import TopicSpec
from tidings._base.model.marks import Mark
from tidings._base.model.packing import Blob, Packed
from tidings._base.model.subscription import FirstName
from tidings._base.schemas.contract import ConsumerSchema, ProducerSchema, WriterSchema
from tidings._base.schemas.schema import Schema
from tidings._core.admin import audit
from tidings._core.catalogue.catalogue import Registration, Replay, TopicDeclaration
from tidings._core.catalogue.lineage import Hop
from tidings._core.catalogue.seals import Seal
from tidings._core.dead_letters.decisions import LetterDecision
from tidings._core.dead_letters.store import StoredLetter
from tidings._core.log import move_journal
from tidings._core.moving.backup_blobs import BlobPart
from tidings._core.packing.blobs import LedgerEntry
from tidings._core.packing.data_keys import StoredErasure, StoredKey
from tidings._core.scheduler.checkpoint import (
    Blame,
    Checkpoint,
    FailureKind,
    Hold,
    LoneLetter,
    RecentStart,
    RedriveRequest,
    SavedOutage,
)
from tidings._core.scheduler.settled import SettledSpans
from tidings._core.worker.hold_store import Base, SplitCheckpoint
from tidings._features.commands.fault import Fault
from tidings._features.commands.operation_store import OperationEntry
from tidings._features.commands.requester import Reply
from tidings._features.commands.workflow_links import CallReply
from tidings._features.connectors.status import ConnectorEntry
from tidings._features.database.bound_engine import Binding
from tidings._features.database.destinations import Destination
from tidings._features.database.mirror import _Written
from tidings._features.database.restores.stamps import Stamp
from tidings._features.database.stager import OutboxBody
from tidings._features.database.subscribers import SubscriberEntry
from tidings._features.database.timelines import HighWater
from tidings._features.database.views import fold
from tidings._features.database.views.fingerprints import Fingerprint
from tidings._features.database.views.samples import Sample
from tidings._features.database.views.snapshots import ViewHead
from tidings._features.delays.releaser import ReleaserCheckpoint
from tidings._features.fleet.events import Error, Submission
from tidings._features.fleet.roster import AgentHeartbeat
from tidings._features.fleet.state_machine import FleetEntry
from tidings._features.leaders.terms import StoredTerm
from tidings._features.schedules.store import ScheduleDefinition, ScheduleRun
from tidings._features.schedules.timetable import Cron, Every
from tidings._features.workflows import inputs
from tidings._features.workflows.archive import EndedRun
from tidings._features.workflows.chain import HistoryRecord
from tidings._features.workflows.erasure import StepResult
from tidings._features.workflows.state import Change, Ending, KeptEvent, Run, Step
from tidings._http.gateway.positions import Position
from tidings._http.gateway.reservations import Reservation
from tidings._http.proxy.adverts import Advert
from tidings._http.proxy.messages import Request, Response
from tidings._http.proxy.routes import Route
from tidings._http.webhooks.endpoints import records as endpoints
from tidings.engines.envelope import NatsWitness, WrappedState
from tidings.engines.interface import SavedProgress
from tidings.engines.kafka.metadata import CommitMetadata, StateReference
from tidings.engines.leases.entries import ClaimEntry, MembershipEntry, WorkerEntry

TIME = 1_700_000_000.25
SPEC = TopicSpec("orders", 3, 86_400.0, True)
ENVELOPE = {"specversion": "1.0", "id": "e1", "source": "shop", "type": "orders", "time": "2023-11-14T22:13:20Z"}
DECLARATION = TopicDeclaration("id", "{region}", True, False, "order.placed", "application/json")
SCHEMA = Schema("json", {"type": "object", "properties": {"id": {"type": "string"}}, "required": ["id"]})
FAULT = Fault("ValueError", "no such order")
HOLD = Hold(b"8 bytes!", 3, 9, 4, False, ~17, 5, TIME, 2, 6, (RedriveRequest(17, 6),), 1)
RUN = Run("r1", b"{}", ENVELOPE, TIME, 2, 3, Ending("failed", b"1", FAULT), "lane")
STEP = Step(
    "step",
    "charge",
    TIME,
    b"[1]",
    "shop:refund",
    ("paid",),
    TIME + 1,
    "lane",
    2,
    True,
    True,
    True,
    4,
    TIME + 2,
    b"7",
    FAULT,
    True,
)
KEPT = KeptEvent("e1", "paid", b"{}", TIME, TIME + 1)
LONE_HOLD = Hold(None, 8, 8, 1, True)
SUBMISSION = Submission("op1", "acme", "create", "b1", {"size": 2}, TIME + 60, 3, 2.0, 30.0, "continue", "r1")
HEADERS = [(b"content-type", b"text/plain")]

VALUES = {
    "connector entry": [ConnectorEntry("source", "amqp://broker/orders", "orders", "it did not answer in time")],
    "unacknowledged ids": [["0f1e-2d3c0", "4b5a-2d3c1"]],
    "bookmark of delays": [ReleaserCheckpoint(), ReleaserCheckpoint(3, 9, TIME)],
    "checkpoint": [
        Checkpoint(7),
        Checkpoint(10, 18, 1, True, (HOLD, LONE_HOLD), 2, 3, TIME + 1, TIME + 2, TIME + 3, ("ValueError: é",)),
        Checkpoint(
            10,
            holds=(
                Hold(b"8 bytes!", 3, 9, 4, failing_since=TIME, cause=FailureKind.UNAVAILABLE, blame=Blame.DOUBTFUL),
            ),
            last_success=TIME - 1,
            outage=SavedOutage(TIME, "Unavailable: é", True),
            lone_letter=LoneLetter(2, TIME + 1),
        ),
        Checkpoint(7, 18, orders_mark=b"mark"),
        Checkpoint(7, last_start=TIME, written=TIME + 1),
        Checkpoint(7, settled=SettledSpans([9, 12], {"00ff": 10})),
    ],
    "checkpoint with listings": [
        Checkpoint(
            900,
            holds=(Hold.listing([3, 4, 800]),),
            limited=3,
            recent_starts=(RecentStart(b"8 bytes!", TIME),),
            full=True,
        )
    ],
    "base of a checkpoint": [Base((HOLD, Hold.listing([3, 4, 800])), (RecentStart(b"8 bytes!", TIME),))],
    "split checkpoint": [SplitCheckpoint(b"billing.charge/3/0123456789abcdef", 7, [0, 2], b"checkpoint")],
    "claim entry": [
        ClaimEntry(None, None),
        ClaimEntry("seat", SavedProgress(7, b"state")),
        ClaimEntry("seat", SavedProgress(7, b"", b"mark")),
    ],
    "consumer entry": [ConsumerSchema("billing", None), ConsumerSchema("billing", SCHEMA, True)],
    "copy of Kafka progress": [CommitMetadata("topic id", 7, b"state", 9.5, "seat", 4)],
    "dead letter": [
        StoredLetter("dead", 1, 7, b"key", b"\xff\x00", ENVELOPE, 10, "ValueError: é", TIME, True),
        StoredLetter("redrive", 1, 7, None, None, ENVELOPE, 1, "", TIME, False, True, 3, 5),
        StoredLetter("discard", 1, 7, b"", b"", ENVELOPE, 1, "", TIME, False),
    ],
    "decision": [LetterDecision("redrive", 1, 7, "e1"), LetterDecision("discard", 2, 9, "e2", {"billing.charge": 4})],
    "delayed event": [Delayed(TIME, SPEC, b"key", b"{}", ENVELOPE)],
    "delayer entry": [True],
    "cancellation": [Cancellation(None, TIME), Cancellation(None, TIME, sequence.Version("0" * 16, 41))],
    "due time": [Due(None), Due(TIME)],
    "engine entry": [True],
    "leader's term": [StoredTerm(1_767_225_600_000_000), StoredTerm(7, TIME)],
    "entry of a fleet's ledger": [
        FleetEntry("submit", "op1", TIME, value=b'{"size":2}', submission=SUBMISSION),
        FleetEntry("fail", "op1", TIME, "holder", 2, 30.0, "half", 0.5, b"1", Error("OSError", "full"), "session"),
    ],
    "gateway key": [bytes(range(32))],
    "heartbeat": [AgentHeartbeat(TIME, 10.0, "1.2", {"region": "eu"})],
    "incarnation entry": ["0123456789abcdef"],
    "Kafka commit": [
        CommitMetadata("topic id", 0, None),
        CommitMetadata("topic id", 7, StateReference("nonce", 12), 9.5, "seat", 4),
    ],
    "Kafka progress": [WrappedState((9, 2), b"state", b"mark")],
    "entry of a move's journal": [
        move_journal.Started("orders", 12, 48, TIME),
        move_journal.Copied("orders", 3, 9, b"mark", True, 2, [move_journal.Run(7, 4, 8, 0, 1, b"steps")]),
        move_journal.Strays("orders", [(b"digest", 7, 2)]),
        move_journal.CaughtUp("orders", TIME),
    ],
    "lineage entry": [[Hop("0123456789ab", "incarnation", 2, [7, 9, 0], True, {"billing.charge": [5, -6]})]],
    "partition counts entry": [[12, 48]],
    "seal entry": [Seal("why"), Seal("why", True, "0123456789ab", "engine", True)],
    "mark": [Mark(), Mark(9, 1, ((5, 4_000_000_000, 3), (2, 17, 1)))],
    "mark of a fleet's published events": [41],
    "NATS progress": [WrappedState(NatsWitness(9, 1_700_000_000_250_000_001), b"state", b"mark")],
    "mirrored key": [{"customers": _Written(True, "log", HighWater(8, TIME), 2, {"0123456789abcdef": 9})}],
    "mirrored table": [{"customers": ["name", "city"]}],
    "outbox destination": [Destination(TopicSpec("tidings.delays", 1), None), Destination(SPEC, DECLARATION, b"zip")],
    "outbox entry": [41],
    "outbox binding": [Binding("0" * 32, "NATS, nats1:4222")],
    "outbox row": [
        OutboxBody(b"destination", b"key", b"{}", ENVELOPE, TIME, "nats:0a1b2c3d"),
        OutboxBody(b"destination", None, None, ENVELOPE, cancels=True),
        OutboxBody(b"destination", b"key", b"{}", ENVELOPE, erasable=True),
    ],
    "relay's engine": ["0" * 32],
    "outbox schema": [ProducerSchema("shop", SCHEMA, ["billing.invoices"], "c301")],
    "pause entry": [TIME],
    "producer entry": ["0123456789abcdef"],
    "progress stamp": [Stamp(7, 3, 2, 9, 1, "billing.charge")],
    "proxied request": [
        None,
        Request(b"id", TIME, 3, "POST", "https", "/api", b"/api/a%20b", b"q=1", HEADERS, b"body", ("192.0.2.1", 80)),
        Request(b"id", TIME, 3, "GET", "http", "", b"/", b"", [], b"", None, 7),
    ],
    "proxied response": [Response(b"id", 503, HEADERS, b"body", True)],
    "pulse of a gateway": [30.0],
    "reservation of an entity": [Reservation("offers", b"o1", "north/o1", TIME)],
    "receipt": [(b"identity", b"content", TIME)],
    "redrive entry": [TIME],
    "first name entry": [FirstName("billing", "charge")],
    "rename entry": ["payments.charge"],
    "partition count entry": [48],
    "replay entry": [Replay(2, [0, 5], [7, 9])],
    "reply": [Reply(b"42"), Reply(fault=FAULT)],
    "resume token": [
        Position([0, 7, 2**40], TIME),
        Position([0, 7], None, b"\0\0\0\0crc!", ((1, 2),), 2**50),
        Position([7], move="0123456789ab"),
    ],
    "route advert": [Advert("users", "host:1", b"key", 3, (Route("GET", "/users/{id:int}"),), "serving", 7, 9, TIME)],
    "run of a schedule": [ScheduleRun(TIME, 7, "retrying", TIME + 1)],
    "schedule": [
        ScheduleDefinition(Every(5_000_000), "all", TIME),
        ScheduleDefinition(Cron("0 3 * * *", "Asia/Tokyo"), "none", TIME),
    ],
    "schema entry": [
        WriterSchema(SCHEMA),
        WriterSchema(Schema("avro", "string"), TIME, ["c301"], True, ["billing.invoices"]),
    ],
    "address of an endpoint": [endpoints.Address("example.com:443", b"box")],
    "filter of an endpoint": [endpoints.Filter(), endpoints.Filter(("orders",), "eu/>", {"tier": "gold"})],
    "description of an endpoint": ["Billing"],
    "switch of an endpoint": [endpoints.Switch(True, "epoch")],
    "secrets of an endpoint": [(endpoints.SigningSecret(b"new"), endpoints.SigningSecret(b"old", TIME))],
    "health of an endpoint": [
        endpoints.Health("epoch", TIME, TIME + 1, "500", "msg_1", "msg_2", disabled=True),
        endpoints.Health("epoch", TIME, TIME + 1, "410", None, announced=True),
    ],
    "identity of an endpoint": [endpoints.Identity("acme", TIME)],
    "start of a topic for endpoints": [TIME],
    "delivery to an endpoint": [
        endpoints.Delivery("orders", b"o1", {"id": "1"}, (b"{}", "application/json")),
        endpoints.Delivery("orders", None, {"id": "2"}, None),
    ],
    "tries of a delivery": [endpoints.Tries(3, "epoch", TIME + 5, TIME)],
    "attempt at a delivery": [endpoints.StoredAttempt("msg_1", "orders", "1", 3, TIME, 0.5, 500, "failed", True)],
    "sealed message": [(b"public key", b"box")],
    "signed route advert": [(b"advert", b"signature")],
    "spilled Kafka state": [b"state"],
    "subscribers of a topic": [
        {"payments.charge": SubscriberEntry("payments", "billing.charge", "inbox", "charge", True)}
    ],
    "subscription entry": [Registration("billing", "orders", [0, 5], 3, {"exclusive": True, "rate": None})],
    "token of an agent": [b"digest", b""],
    "topic declaration": [DECLARATION],
    "update of an operation": [
        OperationEntry("queued", TIME),
        OperationEntry("failed", TIME, 3, (1, 7), "half", 0.5, b"42", FAULT),
    ],
    "audit entry": [audit.Change("redrive", "billing.charge", "detail", 2, ["a", "b"], True, TIME, "ann", "console")],
    "cancellation of a run": [TIME],
    "change of a workflow's key": [
        Change(TIME, True, RUN, {"a": STEP, "b": None}, {"r1": RUN, "r2": None}, {"k": KEPT, "l": None}, ["seen"])
    ],
    "ended run": [EndedRun(RUN, [STEP], 5, TIME)],
    "input of a workflow": [
        inputs.Input(content)
        for content in (
            inputs.Start(b"{}", TIME),
            inputs.Start(b"", TIME, data_keys=(("notes", "key id"),), encrypted=b"ciphertext"),
            inputs.Heard("shop", KEPT),
            inputs.Tick(TIME),
            inputs.Cancel("r1"),
            inputs.Resume("r1"),
            inputs.Work(b"o1", "lane", True),
        )
    ],
    "record of a workflow's history": [HistoryRecord(b"body", TIME, b"o1", "paused", [("r1", TIME)], 3, True)],
    "reply to a workflow": [CallReply("call ship 1", "op", b"7", FAULT)],
    "packed data": [Packed("k1", b"body"), Packed("", blob=Blob("0123456789abcdef" * 2, 7, b"digest"))],
    "data key": [StoredKey(b"key", b"secret")],
    "erasure": [StoredErasure(b"key", TIME, ["k1", "k2"])],
    "erasable entry": [True],
    "blob store entry": ["s3://bucket/prefix"],
    "restored blobs entry": ["0a1b2c3d4e5f"],
    "part of a blob": [BlobPart("scans", Blob("0123456789abcdef" * 2, 7, b"digest"), "k1", 3, b"data")],
    "retention entry": [3600.0],
    "blob entry": [LedgerEntry(TIME, "k1"), LedgerEntry(None, "")],
    "result of a step": [b"7"],
    "encrypted result of a step": [StepResult(b"7"), StepResult(data_keys=(("visits", "k1"),), encrypted=b"hidden")],
    "unheard event": [KEPT],
    "timeline": [((), b"mark"), (((7, 1), (9, 3)), b"mark")],
    "view": [
        ViewHead("first"),
        ViewHead("second", 3600.0, {"log": HighWater(7, TIME)}, True, "third", TIME, ["first"]),
        ViewHead(
            "fourth", definition=fold.ViewDefinition(Fingerprint("cpython-311", "code", "source"), b"0", "all"), steps=3
        ),
    ],
    "view's samples": [[Sample([("event.kind", "a1")], b"{}", TIME, b"1", b"2"), Sample([], b"{}")]],
    "worker entry": [WorkerEntry("host", 1234, "pid space", 10.0, {"seat": MembershipEntry("billing.invoices", True)})],
}
