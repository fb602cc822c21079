"""WorkflowExtension: the life cycle of `@app.workflow`."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from tidings._features.workflows.binder import Binder
from tidings._features.workflows.intake import Intake
from tidings._features.workflows.loss_guard import LossGuard
from tidings._features.workflows.runner import Runner, subscription_to_inputs
from tidings._features.workflows.store import WorkflowStore
from tidings._features.workflows.timers import Timers, election_of
from tidings._features.workflows.workflow import Workflow
from tidings.commands import CommandContracts, workflow_links
from tidings.extend import (
    CATALOGUE,
    Admin,
    AppCore,
    Description,
    Extension,
    NotFound,
    StartOrder,
    StepStore,
    Subscription,
    Worker,
    audit,
)


class WorkflowExtension(Extension):
    """The extension that starts a workflow's subscriptions, and stands for the keeper of its timers."""

    start_order = StartOrder.AFTER_HANDLERS
    label = "workflow"

    def __init__(self, core: AppCore, workflow: Workflow) -> None:
        self.identity = "responder", workflow.name  # So that no responder shares its command.
        self.forgetful = False  # A harness sets it, to have each run replayed after each step.
        self._core = core
        self._workflow = workflow
        self.describe()  # Checks the options of its subscriptions now.

    def describe(self) -> Description:
        workflow = self._workflow
        inputs = workflow_links.inputs_of(workflow.name, workflow.command.topic.spec.partitions)
        return Description(
            responds=[(workflow.command, workflow.function)],
            subscriptions=[
                *Intake(workflow).subscriptions,
                subscription_to_inputs(workflow, inputs, workflow.function),
            ],
            stays_up_for=["a workflow"],  # Its timers need a worker.
            injects_any=["a workflow"],
        )

    async def start(self, worker: Worker) -> None:
        client, workflow, command = worker.client, self._workflow, self._workflow.command
        command.prepare()
        _, sent = await client.ensure(CATALOGUE, command.topic.spec)
        store = worker.add(WorkflowStore(client, workflow.name, sent.partitions))
        await store.open()
        await client.share(CommandContracts).ensure_responder(command)
        await client.contracts.enrol(command.topic.codec)

        binder = Binder(worker.resources, self._core.extensions(StepStore))  # type: ignore[type-abstract]
        runner = Runner(workflow, worker, store, binder, partial(self._discarder, store), self.forgetful)
        intake = Intake(workflow)
        intake.store = store
        for subscription in intake.subscriptions:
            worker.guard(subscription.name, partial(LossGuard, store))
        own = [runner.subscription, *intake.subscriptions]
        worker.for_each_subscription(partial(_leave_hooks_to_steps, {it.name for it in own}))
        await worker.subscribe(own)

        timers = worker.add(Timers(store, intake.heard))
        worker.spawn(timers.follow)
        worker.elect(election_of(workflow.name), timers.lead)

    def _discarder(self, store: WorkflowStore, run_id: str) -> Callable[[], Awaitable[None]]:
        async def discard() -> None:
            with suppress(NotFound), audit.unrecorded():
                await Admin(self._core.connections.current()).discard(f"{store.name}.runs", [run_id])

        return partial(store.outage.outlast, discard)


def _leave_hooks_to_steps(names: set[str], subscription: Subscription) -> None:
    if subscription.name in names:
        subscription.hooks = ()
