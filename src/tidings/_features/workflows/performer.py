"""Performer: carries out one job of a run, such as a step, an undo, a publish or the report of its end."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from tidings._features.workflows import erasure, functions, metrics
from tidings._features.workflows.archive import ended_record
from tidings._features.workflows.binder import Binder, BoundStep
from tidings._features.workflows.execution import ReplayError, SchemaNeeded
from tidings._features.workflows.functions import Function
from tidings._features.workflows.jobs import Job, message_id
from tidings._features.workflows.lost_steps import ResultChanged, find_lost
from tidings._features.workflows.session import Session
from tidings._features.workflows.store import WorkflowStore
from tidings._features.workflows.workflow import Workflow
from tidings.commands import Fault, operation_store, send_record, workflow_links
from tidings.extend import (
    Backoff,
    Caller,
    ConfigurationError,
    InvalidEvent,
    InvalidReply,
    Message,
    Record,
    Reject,
    Subscription,
    TidingsError,
    cloudevents,
    event_record,
    headline,
)

log = logging.getLogger("tidings.workflows")

STEP_TYPE = "tidings.step"


class Performer:
    """One workflow's performer in one worker."""

    def __init__(
        self, workflow: Workflow, store: WorkflowStore, subscription: Subscription, caller: Caller, binder: Binder
    ) -> None:
        self._workflow = workflow
        self._store = store
        self._client = store.client
        self._subscription = subscription
        self._caller = caller
        self._binder = binder
        self._outage = Backoff(f"writing for the runs of {workflow.name!r}")

    async def perform(self, session: Session, job: Job, lane: Message) -> tuple[bytes, Fault | None]:
        """The job's encoded result, or its rejection. What it raises is the failure of its lane's event."""
        kind = job.step.kind
        if kind in ("undo", "report") and job.run is session.machine.state.run and session.running:
            await asyncio.wait(session.running)  # They have been cancelled, and an undo must not pass its step.
        if kind == "step":
            return await self._step(session, job, lane)
        try:
            if kind == "undo":
                await self._undo(session, job, lane, job)
            elif kind == "replay":
                await self._replay(session, job)
            elif kind == "report":
                await self._report(session, job)
            elif kind == "progress":
                await self._progress(job)
            else:
                record, message = self._message(session, job, lane)
                await self._call(session, job, self._send, (session.machine.key, job), record, message)
        except InvalidEvent as error:
            raise Reject(f"{kind} {job.step.name!r}: {error}") from None
        return b"", None

    async def reapply_lost(self, session: Session, job: Job, lane: Message) -> None:
        """Apply again what a restore has taken from a database, before the job builds on it."""
        machine = session.machine
        if job.step.kind == "replay" or job.step.committed:
            return
        for lost in await self._outage.outlast(
            partial(find_lost, machine, self._binder, job, self._client.clock.now())
        ):
            if job.step.lane != job.lane:
                return
            log.warning(
                "%s: applying %s again for run %r: its database has lost it", self._workflow.name, lost.id, job.run.id
            )
            try:
                await (self._undo if lost.step.kind == "undo" else self._repeat)(session, lost, lane, job)
            except Reject:
                if not job.run.cancelled or lost.step.kind == "undo":
                    raise
        if job.step.kind == "report" and machine.state.steps.get(job.id) is job.step:
            job.step.committed = True  # Or a repeat of the report might take their expiry for a loss.
            machine.state.put_step(job.id, job.step)
            await session.flush()

    # The user's functions

    async def _step(self, session: Session, job: Job, lane: Message) -> tuple[bytes, Fault | None]:
        call = job.call
        assert call
        arguments = call.copy_arguments()
        bound = self._bind(call.target, len(arguments))
        encode = partial(functions.encode_result, call.name, call.options["codec"])
        record, message = self._message(session, job, lane)
        outcome: tuple[bytes, Fault | None]
        try:
            if bound.store:
                ids, hide = (message_id(job.run, ""), message.id, None), erasure.result_hider(self._client, job.run)
                once = bound.in_transaction(ids, [*arguments, message], lambda result: hide(encode(result)))
                kept = await self._call(session, job, once, (), record, message)
                outcome = await self._outage.outlast(partial(erasure.revealed_result, self._client, kept)), None
                job.step.committed = True
            else:
                outcome = (
                    encode(await self._call(session, job, bound.call, (*arguments, message), record, message)),
                    None,
                )
        except InvalidReply:
            raise
        except Reject as rejection:
            outcome = b"", Fault.of(rejection)
        metrics.count(self._subscription, "step")
        return outcome

    async def _repeat(self, session: Session, job: Job, lane: Message, within: Job) -> None:
        call, fault = job.call, within.step.fault
        assert call
        is_resumed = fault is not None and fault.kind == ResultChanged.__name__
        hide = erasure.result_hider(self._client, job.run)

        def encode(result: object) -> bytes:
            if functions.encode_result(call.name, call.options["codec"], result) != job.step.result and not is_resumed:
                raise ResultChanged(call.name)
            return hide(job.step.result)

        arguments = call.copy_arguments()
        record, message = self._message(session, job, lane)
        ids = message_id(job.run, ""), message.id, None
        once = self._bind(call.target, len(arguments)).in_transaction(ids, [*arguments, message], encode)
        await self._call(session, job, once, (), record, message, within)

    async def _undo(self, session: Session, job: Job, lane: Message, within: Job) -> None:
        undone, call = session.machine.state.steps[job.step.undo], job.call
        undone_id = message_id(job.run, job.step.undo)
        if undone.kind == "call":
            with suppress(ConfigurationError):  # It has a plain responder.
                cancel = partial(workflow_links.request_cancellation, self._client, undone.topics[0], undone_id)
                await self._outage.outlast(cancel)
            return
        function = (call and call.undo) or functions.find_function(undone.undo, self._workflow.function)
        if function is None:
            raise Reject(
                f"step {undone.name!r} must be undone by {undone.undo}, which the workflow no longer has. Define it "
                "again at the top of that module or of the workflow's, and redrive the run"
            )
        arguments = call.copy_arguments() if call else functions.decode_arguments(function, undone.arguments)
        bound = self._bind(function, len(arguments))
        record, message = self._message(session, job, lane)
        if bound.store:
            shares_store = call is not None and self._binder.store_of(call.target, len(arguments)) is bound.store
            in_doubt = shares_store and (not undone.order or undone.fault is not None or undone.committed)
            ids = message_id(job.run, ""), message.id, undone_id if in_doubt else None
            once = bound.in_transaction(ids, [*arguments, message], lambda result: b"null")
            await self._call(session, job, once, (), record, message, within)
            job.step.committed = True
        else:
            await self._call(session, job, bound.call, (*arguments, message), record, message)
        metrics.count(self._subscription, "undo")

    def _bind(self, function: Function, arguments: int) -> BoundStep:
        try:
            return self._binder.bind(function, arguments)
        except ConfigurationError as error:
            raise Reject(str(error)) from None

    async def _call(
        self,
        session: Session,
        job: Job,
        function: Function,
        arguments: Sequence[object],
        record: Record,
        message: Message,
        within: Job | None = None,
    ) -> Any:
        """An ended job runs again `within` another, and is cancelled if that one is abandoned."""
        timeout = (job.call and job.call.duration) or self._workflow.timeout
        task = self._caller.start(function, arguments, record, message, timeout, lambda: session.tenure.is_ending)
        session.running[task] = within or job
        try:
            return await task
        finally:
            del session.running[task]

    def _message(self, session: Session, job: Job, lane: Message) -> tuple[Record, Message]:
        """A step is called as if for an event of its own, in the run's chain of events and in its trace."""
        run, step, name = job.run, job.step, self._workflow.name
        envelope = {
            attribute: text for attribute, text in run.attributes.items() if attribute not in workflow_links.CALLER
        }
        envelope |= {
            "specversion": "1.0",
            "id": message_id(run, job.id),
            "source": name,
            "type": STEP_TYPE,
            "subject": f"{step.kind} {step.name}",
            "time": cloudevents.format_time(step.started),
            "correlationid": run.attributes.get("correlationid", run.id),
            "causationid": run.id,
        }
        record = Record.of(lane.offset, session.machine.key, None, envelope)
        return record, Message.of(record, name, lane.partition, lane.attempt, lane.redriven)

    # Tidings' own jobs

    async def _send(self, key: bytes, job: Job) -> None:
        call = job.call
        assert call
        client, [value] = self._client, call.copy_arguments()
        id, attributes = message_id(job.run, job.id), call.options["attributes"]
        if call.kind == "publish":
            await self._outage.outlast(lambda: client.publish(call.target, value, id=id, attributes=attributes))
            return

        async def send() -> None:
            call.target.prepare()
            await client.contracts.enrol(call.target.topic.codec)
            record = event_record(call.target.topic, value, client.source, client.clock.stamp(), id, attributes)
            if call.target.name == self._workflow.name and record.key == key:
                raise Reject(
                    "the run has called its own workflow with its own key, and would wait for ever, since runs of one "
                    "key go one at a time. Use another key, or `flow.restart`"
                )
            record.attributes.update(zip(workflow_links.CALLER, (self._workflow.name, key.hex(), job.id), strict=True))
            await send_record(client, call.target, record, client.publish_record)

        await self._outage.outlast(send)

    async def _progress(self, job: Job) -> None:
        assert job.call
        note, fraction = job.call.copy_arguments()
        entry = operation_store.OperationEntry("running", self._client.clock.now(), 1, note=note, fraction=fraction)
        await self._store.keep_appending([self._store.update(job.run.id, entry, job.run.data_keys)])

    async def _replay(self, session: Session, job: Job) -> None:
        """The same code would fail in the same way, so the run is paused at once."""
        while error := session.machine.try_replay(job, self._client.clock.now()):
            if isinstance(error, SchemaNeeded) and await self._outage.outlast(
                partial(self._client.contracts.learn, error.topic, error.codec, error.data)
            ):
                continue
            if isinstance(error, TidingsError) and (isinstance(error, ReplayError) or not error.__traceback__):
                raise Reject(str(error)) from error.__cause__
            raise Reject(f"the workflow's function raised {headline(error)}") from error

    async def _report(self, session: Session, job: Job) -> None:
        run, machine, store, now = job.run, session.machine, self._store, self._client.clock.now()
        ending = run.ending
        assert ending
        has_begun = run is machine.state.run
        if has_begun and self._binder.stores:
            # An erased run cannot be replayed to find those that it has used.
            used = (
                None
                if run.is_erased
                else {self._binder.store_of(*function) for function in machine.functions_used(now)}
            )
            for step_store in (it for it in self._binder.stores if used is None or it in used):
                await self._outage.outlast(partial(step_store.retire, message_id(run, ""), now))
        if ending.state == "restarted":
            return
        entry = operation_store.OperationEntry("failed" if ending.fault else "succeeded", now, 1)
        entry.value, entry.fault, entry.is_final = ending.value, ending.fault, True
        steps = list(machine.state.steps.values()) if has_begun else []
        record = ended_record(machine.key, run, steps, now, partial(erasure.hidden_end, self._client))
        await store.keep_appending([store.history_record(*record), store.update(run.id, entry, run.data_keys)])
        await self._outage.outlast(
            partial(workflow_links.reply_to_caller, self._client, run.id, run.attributes, ending.value, ending.fault)
        )
        metrics.count(self._subscription, ending.state)
