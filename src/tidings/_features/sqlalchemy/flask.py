"""The lookup of the Flask app behind Flask-SQLAlchemy's sessions, which work only inside its app context."""

import gc
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeGuard

from sqlalchemy import Engine
from sqlalchemy.orm import scoped_session

from tidings.extend import ConfigurationError


class FlaskSQLAlchemy(Protocol):
    """Flask-SQLAlchemy's extension object."""

    @property
    def session(self) -> scoped_session[Any]: ...
    @property
    def engines(self) -> Mapping[str | None, Engine]: ...


class FlaskApp(Protocol):
    """A Flask app."""

    extensions: dict[str, Any]

    def app_context(self) -> AbstractContextManager[object]: ...


class FlaskHost(NamedTuple):
    """The Flask app in whose context a handler's session is used."""

    session: scoped_session[Any]
    app_context: Callable[[], AbstractContextManager[object]]
    engines: list[Engine]


def is_flask_sqlalchemy(extension: object) -> TypeGuard[FlaskSQLAlchemy]:
    module = sys.modules.get("flask_sqlalchemy")
    return module is not None and isinstance(extension, module.SQLAlchemy)


def engine_of(extension: FlaskSQLAlchemy, app: FlaskApp, bind_key: str | None) -> Engine:
    """It needs the app's context."""
    if app.extensions.get("sqlalchemy") is not extension:
        raise ConfigurationError("call Flask-SQLAlchemy's `init_app` with this Flask app before the Database's")
    if bind_key not in extension.engines:
        raise ConfigurationError(f"this Flask app has no database under the bind key {bind_key!r}")
    engine: Engine = extension.engines[bind_key]
    return engine


def flask_host(extension: object, engine: Engine) -> FlaskHost | None:
    """None unless `extension` is Flask-SQLAlchemy's. Raises ConfigurationError if no app of it has this engine."""
    if not is_flask_sqlalchemy(extension):
        return None
    for app in _apps():
        if app.extensions.get("sqlalchemy") is extension:
            with app.app_context():
                engines = list(extension.engines.values())
            if any(each.pool is engine.pool or each.url == engine.url for each in engines):
                return FlaskHost(extension.session, app.app_context, engines)
    raise ConfigurationError(
        "sessions= belongs to Flask-SQLAlchemy, but the engine is not one of its own, so a handler's transaction would "
        "cover none of its writes: inside `with flask_app.app_context():`, pass its `db.engine` to the Database"
    )


def _apps() -> Iterator[Any]:
    import flask

    if flask.has_app_context():
        yield flask.globals.app_ctx.app
    # Neither the extension nor its engine has a public way back to the app.
    # A list of all objects would hold the tuples that other threads are building, which CPython then fails to resize.
    kinds = _with_subclasses(flask.Flask)
    yield from [each for each in gc.get_referrers(*kinds) if type(each) in kinds]


def _with_subclasses(kind: type[Any]) -> list[type[Any]]:
    return [kind, *(it for subclass in kind.__subclasses__() for it in _with_subclasses(subclass))]
