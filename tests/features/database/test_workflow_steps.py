"""A workflow's step that takes a database's session commits with its record, once."""

import asyncio
import itertools
from contextlib import nullcontext

import pytest
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from tests.features.database.backups import back_up
from tests.features.database.banks import Moved, record
from tidings import Command, CommandFailed, Message, Reject, Topic, Unavailable
from tidings._features.database.steps import _RESULT
from tidings._features.workflows.erasure import revealed_result
from tidings._features.workflows.performer import Performer
from tidings.extend import Client
from tidings.testing import Harness

pay = Command("pay", int, reply=int)


def steps_of(bank, work):
    """`work(amount, tx)` as a step, in the way of the bank's library."""

    def plain(amount: int, message: Message, session: Session) -> int:
        return work(amount, bank.tx(session))

    async def awaited(amount: int, session: AsyncSession) -> int:
        return await session.run_sync(lambda inner: work(amount, bank.tx(inner)))

    def in_django(amount: int) -> int:
        return work(amount, bank.tx)

    return {"sync": plain, "async": awaited}.get(getattr(bank, "library", "")) or bank.db.step(in_django)


def lose_result_of_attempt(attempt, monkeypatch):
    step = Performer._step

    async def lose_the_result(self, session, job, lane):
        outcome = await step(self, session, job, lane)
        if lane.attempt == attempt:
            raise OSError("after the commit")
        return outcome

    monkeypatch.setattr(Performer, "_step", lose_the_result)


async def test_a_step_whose_result_is_lost_after_its_commit_takes_effect_once(open_bank, moved, monkeypatch):
    bank, calls = open_bank(), []

    def debit(amount, tx):
        calls.append(amount)
        record(Moved("a", -amount), tx)
        tx.publish(moved, Moved("a", -amount))
        if len(calls) == 1:
            raise OSError("before the commit")
        return len(calls)

    lose_result_of_attempt(2, monkeypatch)
    function = steps_of(bank, debit)

    @bank.app.workflow(pay)
    async def run(amount, flow):
        return await flow.step(function, amount)

    async with Harness(bank.app) as harness:
        operation = bank.app.operation(pay, await bank.app.send(pay, 5))
        await harness.advance(60)
        assert await operation.result(timeout=60) == 2
        assert await harness.published(moved) == [Moved("a", -5)]
    assert (await bank.entries(), calls) == ([("a", -5)], [5, 5])


async def test_the_result_of_a_step_for_an_erasable_event_is_kept_encrypted(open_bank, monkeypatch):
    bank, calls = open_bank(), []
    visits = Topic("visits", str, key=lambda text: "ann", erasable=True)
    note = Command("note", str, reply=str, key=len)

    lose_result_of_attempt(1, monkeypatch)
    function = steps_of(bank, lambda amount, tx: calls.append(amount) or amount)

    @bank.app.workflow(note, on=visits)
    async def run(text, flow):
        return str(await flow.step(function, int(text)))

    async with Harness(bank.app) as harness:
        await harness.publish(visits, "123456789", id="v")
        await harness.advance(60)
        assert (await bank.app.operation(note, "v").result(timeout=60), len(calls)) == ("123456789", 1)
        [(kept,)] = await bank.db.store.run(lambda sql: sql.query("SELECT body FROM tidings_views"), "read")
        assert b"123456789" not in bytes(kept)
        await harness.admin.erase("visits", "ann")
        with pytest.raises(Unavailable, match="erased"):
            await revealed_result(Client.of(bank.app.admin), _RESULT.decode(bytes(kept)))


async def test_only_a_step_that_has_committed_is_undone_and_the_records_go_in_time(open_bank):
    bank = open_bank(window=60)

    def debit(amount, tx):
        record(Moved("a", -amount), tx)
        if amount > 10:
            raise Reject("too much")
        return amount

    function, refund = steps_of(bank, debit), steps_of(bank, lambda amount, tx: record(Moved("a", amount), tx))

    @bank.app.workflow(pay)
    async def run(amount, flow):
        await asyncio.gather(*(flow.step(function, it, undo=refund) for it in (1, 2)))
        return await flow.step(function, amount, undo=refund)

    async with Harness(bank.app) as harness:
        with pytest.raises(CommandFailed, match="too much"):
            await bank.app.operation(pay, await bank.app.send(pay, 50)).result(timeout=60)
        assert await bank.entries() == [("a", -2), ("a", -1), ("a", 1), ("a", 2)]
        await harness.advance(61)
        assert await bank.app.operation(pay, await bank.app.send(pay, 3)).result(timeout=60) == 3
    assert await bank.count("tidings_folded") == await bank.count("tidings_views") == 3


def sleeps_after_debits(bank, result, ending):
    """A workflow that debits 1 and 2 and then sleeps. `ending` is what it does next."""

    def debit(amount, tx):
        record(Moved("a", -amount), tx)
        return result(amount)

    function, refund = steps_of(bank, debit), steps_of(bank, lambda amount, tx: record(Moved("a", amount), tx))

    @bank.app.workflow(pay)
    async def run(amount, flow):
        await flow.step(function, 1, undo=refund)
        await flow.sleep(100)
        second = await flow.step(function, 2, undo=refund)
        await flow.sleep(100)
        if ending == "step":
            await flow.step(function, 3)
        elif ending == "undo":
            raise Reject("no")
        return second


async def lose_the_second_debit(bank, harness):
    operation = bank.app.operation(pay, await bank.app.send(pay, 0))
    await harness.advance(1)
    restore = await back_up(bank.url)
    await harness.advance(100)
    assert await bank.entries() == [("a", -2), ("a", -1)]
    await restore()
    assert await bank.entries() == [("a", -1)]
    return operation


@pytest.mark.parametrize(
    ("ending", "amounts"), [("step", [-3, -2, -1]), ("return", [-2, -1]), ("undo", [-2, -1, 1, 2])]
)
async def test_a_step_that_a_restore_took_is_applied_again_before_the_run_goes_on(open_bank, ending, amounts):
    bank = open_bank()
    sleeps_after_debits(bank, lambda amount: amount, ending)
    async with Harness(bank.app) as harness:
        operation = await lose_the_second_debit(bank, harness)
        await harness.advance(100)
        assert (await operation.status()).state == ("failed" if ending == "undo" else "succeeded")
    assert await bank.entries() == [("a", amount) for amount in amounts]


@pytest.mark.parametrize(("action", "amounts"), [("resume", [-3, -2, -1]), ("cancel", [-1, 1])])
async def test_a_lost_step_that_now_gives_another_result_pauses_its_run(open_bank, action, amounts):
    bank, numbers = open_bank(), itertools.count()
    sleeps_after_debits(bank, lambda amount: next(numbers), "step")
    async with Harness(bank.app) as harness:
        operation = await lose_the_second_debit(bank, harness)
        await harness.advance(100)
        [letter] = await harness.dead_letters()
        assert "is missing from its database" in letter.error
        assert await bank.entries() == [("a", -1)]
        await (bank.app.admin.resume_run("pay", operation.id) if action == "resume" else operation.cancel())
        with nullcontext() if action == "resume" else pytest.raises(CommandFailed, match="cancelled"):
            assert await operation.result(timeout=60) == 1
    assert await bank.entries() == [("a", amount) for amount in amounts]
