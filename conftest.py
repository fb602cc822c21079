"""The `url` fixture runs a test once on each engine. Servers are shared, so tests name things with `unique`.

This file is at the top because it serves both `tests` and the conformance suite in `src`.
"""

import contextlib
import zlib

import pytest

from tests.servers import ENGINES, SERVERS, require
from tests.servers.sharing import SharedBrokers

pytest_plugins = ["tidings.engines.conformance.fixtures"]


def pytest_addoption(parser):
    parser.addoption(
        "--engine",
        action="append",
        help=f"run the tests that take any engine on this one only: {', '.join(ENGINES)}, or a URL. May be repeated.",
    )
    parser.addoption("--clusters", action="store_true", help="also run the tests that need three servers")
    parser.addoption("--slow", action="store_true", help="also run the tests that take long, or need a slow server")


def pytest_generate_tests(metafunc):
    if "engine_name" in metafunc.fixturenames:
        if names := metafunc.config.getoption("engine"):
            metafunc.parametrize("engine_name", names, ids=[name.partition(":")[0] for name in names])
        else:
            quick = default_engines(metafunc.definition)
            cases = [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in ENGINES]
            metafunc.parametrize("engine_name", cases)


def default_engines(test):
    """Where `make test` runs a test that takes any engine. `make test-all` runs it on the others too.

    The conformance suite shows that the engines are alike, so it runs on each. Any other test runs on SQLite, and
    on a server that its name picks.
    """
    if test.nodeid.startswith(("src/", "tests/engines/")):
        return ENGINES
    servers = sorted(SERVERS)
    return ["sqlite", servers[zlib.crc32(test.name.encode()) % len(servers)]]


def pytest_collection_modifyitems(config, items):
    for marker, option in (("cluster", "clusters"), ("slow", "slow")):
        if not config.getoption(option):
            config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker(marker)])
            items[:] = [item for item in items if not item.get_closest_marker(marker)]


@pytest.fixture(scope="session")
def shared_server():
    """`shared_server(Postgres)` starts that server on first use, for the rest of the run. Do not stop it."""
    started = {}
    with contextlib.ExitStack() as stack:

        def get(server_class):
            require(server_class)
            if server_class not in started:
                started[server_class] = stack.enter_context(server_class())
            return started[server_class]

        yield get


@pytest.fixture(scope="session")
def shared_brokers(tmp_path_factory, worker_id):
    folder = tmp_path_factory.getbasetemp()
    with SharedBrokers(folder if worker_id == "master" else folder.parent) as brokers:
        yield brokers


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path / 'tidings.db'}"


@pytest.fixture
def url(engine_name, sqlite_url, shared_server):
    if engine_name in SERVERS:
        return shared_server(SERVERS[engine_name]).url
    return sqlite_url if engine_name == "sqlite" else engine_name
