"""`--only` and `--except`, which run and scale a part of an app."""

import pytest
import yaml

from tidings import App, Topic
from tidings.engines.conformance.support.waiting import DEADLINE

SERVICE = """
from tidings import App, Command, Topic

app, jobs = App("shop"), Topic("jobs", str, partitions=3)
for name in ("billing-invoice", "billing-refund", "mail"):
    app.subscribe(jobs, name=name)(lambda job, name=name: print("did", name))
app.every(3600, name="sweep")(lambda due: None)
app.respond(Command("quote", str))(lambda request: None)
"""


@pytest.fixture(autouse=True)
def service(cli):
    (cli.folder / "service.py").write_text(SERVICE)


@pytest.mark.parametrize("options", [[], ["--workers", "1"]], ids=["alone", "supervised"])
def test_only_the_selected_parts_run(cli, sqlite_url, options):
    app = App("test", sqlite_url)
    app.sync.publish(Topic("jobs", str, partitions=3), "a")
    run = cli.start("run", "--only", "billing-*", "service", "--only", "quote", "--except", "shop.*-refund", *options)
    cli.shows("did billing-invoice")
    cli.shows("shop: running")
    run.terminate()
    assert run.wait(DEADLINE) == 0
    assert {it.name for it in app.sync.admin.subscriptions()} <= {
        "shop.billing-invoice",
        "quote.sent",
        "quote.requests",
    }
    assert [word for word in ("refund", "mail", "sweep", "quote: responder") if word in cli.output()] == [
        "quote: responder"
    ]
    app.sync.close()


def test_a_workflow_is_listed_as_one(cli):
    workflow = '@app.workflow(Command("refund", int))\nasync def refund(request, flow): ...\n'
    (cli.folder / "service.py").write_text(SERVICE + workflow)
    cli.start("run", "service", "--only", "refund")
    cli.shows("refund: workflow")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["run", "--only", "biling"], "--only 'biling' matches nothing. App 'shop' has quote, shop.billing-invoice"),
        (["keda", "--except", "biling"], "--except 'biling' matches nothing"),
        (["run", "--except", "*"], "leaves nothing to run"),
    ],
)
def test_a_pattern_that_cannot_be_meant_is_refused(cli, options, cause):
    assert cause in " ".join(cli.refuses(*options, "service").split())


def test_keda_scales_on_the_selected_parts_and_to_zero_if_they_allow_it(cli):
    _, scaled = yaml.safe_load_all(cli("keda", "service", "--only", "billing-*").stdout)
    watched = {trigger["metadata"]["url"].rpartition("/")[2] for trigger in scaled["spec"]["triggers"]}
    assert (watched, scaled["spec"]["minReplicaCount"]) == ({"shop.billing-invoice", "shop.billing-refund"}, 0)
