"""Reading a database URL as Django, SQLAlchemy or a hosting provider wrote it. No message repeats its password."""

import os
import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, unquote

from perdure.chart.problems import suggest
from perdure.errors import UsageError, extra
from perdure.logs import logger

MEMORY = ":memory:"

_FORMS = "a database URL looks like 'sqlite:///orders.db' or 'postgresql://user@host/database'"
_SQLITE_SCHEMES = {"sqlite", "sqlite3", "spatialite"}
_POSTGRES_SCHEMES = {"postgres", "postgresql", "postgis", "pgsql", "psql", "timescale", "timescalegis"}
# These drivers open encrypted or remote databases, which Python's sqlite3 would take for new local files.
_FOREIGN_SQLITE_DRIVERS = {"pysqlcipher", "libsql", "aiolibsql"}
# Parameters that tune the application's own client or pool, and so say nothing about which database is meant.
_CLIENT_PARAMETERS = {
    *("atomic_requests", "autocommit", "conn_health_checks", "conn_max_age", "disable_server_side_cursors"),
    *("connection_limit", "pool_timeout", "socket_timeout", "timeout", "command_timeout", "max_connections"),
    *("prepare_threshold", "prepared_statement_cache_size", "statement_cache_size", "supa", "uselibpqcompat"),
    *("cached_statements", "check_same_thread", "detect_types", "isolation_level", "transaction_mode", "cache"),
    "workaround",
}
_SCHEMA_PARAMETERS = {"schema", "currentschema", "search_path"}
_SSL_MODES = {"true": "require", "1": "require", "no-verify": "require", "false": "disable", "0": "disable"}
_YES = {"true", "1", "yes", "on"}
_STRAY_AT = re.compile(r"[^?]*[@/][^?]*@")
_UNREADABLE = "the PostgreSQL URL cannot be read; percent-encode a password's special characters"


@dataclass(frozen=True, slots=True)
class SqliteUrl:
    """`path` is absolute, or `MEMORY`."""

    path: str
    must_exist: bool = False


@dataclass(frozen=True, slots=True)
class PostgresUrl:
    """`options` are libpq's. `is_pooled` says that the URL names a pooler in transaction mode."""

    options: dict[str, Any] = field(repr=False)
    is_pooled: bool = False


def read_url(url: Any, schema: str) -> SqliteUrl | PostgresUrl:
    """Raises `UsageError`, with the cause, for a URL whose meaning cannot be honoured."""
    text = _text_of(url)
    scheme, separator, rest = text.strip().partition("://")
    database, _, driver = scheme.lower().removeprefix("jdbc:").partition("+")
    if separator and database in _POSTGRES_SCHEMES:
        return _postgres(rest, schema)
    if not separator or database not in _SQLITE_SCHEMES:
        raise UsageError(f"{_FORMS}; remove the quotes around this one" if scheme[:1] in ("'", '"') else _FORMS)
    if driver in _FOREIGN_SQLITE_DRIVERS and not (rest.startswith("/") and os.path.isfile(_absolute(rest[1:]))):
        raise UsageError(f"the driver {driver!r} is not supported; perdure opens plain SQLite files")
    return _sqlite(rest, text.lstrip().partition("://")[2])


def _text_of(url: Any) -> str:
    """SQLAlchemy's objects hide their password from `str`, and write a space in a parameter as a plus."""
    if isinstance(url, os.PathLike):
        return f"sqlite:///{quote(os.fsdecode(url))}"
    if not hasattr(url, "render_as_string"):
        return str(url)
    text: str = url.render_as_string(hide_password=False)
    address, mark, query = text.partition("?")
    return address + mark + query.replace("+", "%20")


def _parameters(query: str) -> list[tuple[str, str]]:
    return [(unquote(name), value) for name, _, value in (each.partition("=") for each in query.split("&") if each)]


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _sqlite(location: str, verbatim: str) -> SqliteUrl:
    path, _, query = location.partition("?")
    if path in ("", MEMORY):
        path = f"/{MEMORY}"
    if not path.startswith("/") or path == "/" or "\0" in unquote(path):
        raise UsageError("write 'sqlite:///orders.db' for a relative path, or 'sqlite:////data/orders.db'")
    parameters = {name.lower(): unquote(value).lower() for name, value in _parameters(query)}
    path = unquote(path[1:])
    if parameters.pop("uri", "") in _YES or path.startswith("file:"):
        path = re.sub(r"^file:(//(localhost)?(?=/))?", "", path)
    if path != verbatim[1:] and verbatim.startswith("/") and _is_named_verbatim(verbatim[1:], path):
        return SqliteUrl(_absolute(verbatim[1:]))
    mode = parameters.pop("mode", "rwc")
    if mode not in ("rw", "rwc", "memory"):
        raise UsageError(f"the SQLite URL has mode={mode!r:.20}, but the engine opens its file to read and write")
    for name in parameters.keys() - _CLIENT_PARAMETERS:
        raise UsageError(f"the SQLite URL has the parameter {name!r:.40}, which perdure cannot honour; remove it")
    return SqliteUrl(MEMORY if path in ("", MEMORY) or mode == "memory" else _absolute(path), mode == "rw")


def _is_named_verbatim(text: str, decoded: str) -> bool:
    """A path may really have `?` or `%` in it, and release 0.1 made its file under the whole text of the URL."""
    verbatim = _absolute(text)
    if re.search("[?%]", os.path.dirname(text)) and os.path.isdir(os.path.dirname(verbatim)):
        return True
    if os.path.exists(verbatim) and "?" in os.path.basename(verbatim):
        message = "The engine keeps to the file %r, not %r; to move, export it, delete it, and import the export"
        logger.warning(message, verbatim, _absolute(decoded))
    return os.path.exists(verbatim)


def _postgres(location: str, schema: str) -> PostgresUrl:
    with extra("postgres"):
        import psycopg
    # Otherwise a part of the password would be taken for the host, port or database, and be shown in errors.
    if _STRAY_AT.match(location):
        raise UsageError(_UNREADABLE)
    # As libpq does, take everything up to an @ before the first slash for the user and password.
    credentials = match[0] if (match := re.match(r"[^@/?:]*(:[^@/]*)?@", location)) else ""
    address, _, query = location.removeprefix(credentials).partition("?")
    try:
        options = psycopg.conninfo.conninfo_to_dict(f"postgresql://{credentials}{address}".replace(" ", "%20"))
    except psycopg.Error:
        raise UsageError(_UNREADABLE) from None
    if address.startswith("//") and address.count("/") > 2:
        # django-environ writes the folder of a socket before the database.
        options["host"], _, options["dbname"] = unquote(address[1:]).rpartition("/")
    known = {each.keyword.decode() for each in psycopg.pq.Conninfo.get_defaults()}
    hosts, is_pooled = list[str](), False
    if not re.fullmatch(r"[\d,]*", str(options.get("port", ""))):
        raise UsageError(_UNREADABLE)
    for name, encoded in _parameters(query):
        value = unquote(_with_spaces(encoded) if name == "options" else encoded)
        if name in ("ssl", "sslmode"):
            if name == "sslmode" or "sslmode" not in options:  # `ssl=true` must not weaken `sslmode=verify-full`
                options["sslmode"] = _SSL_MODES.get(value.lower(), value.lower())
        elif name == "requiressl":
            options["sslmode"] = "require" if value.lower() in _YES else "prefer"
        elif name == "unix_sock" and (socket := re.fullmatch(r"(/.*)/\.s\.PGSQL\.(\d+)", value)):
            options["host"], options["port"] = socket.groups()
        elif name == "host":
            hosts += value.split(",")
        elif name in known:
            options[name] = value
        elif name == "pgbouncer":
            is_pooled = value.lower() in _YES
        elif name.lower() in _SCHEMA_PARAMETERS and "@" not in encoded:
            _check_schema(name, value, schema)
        elif name.lower() not in _CLIENT_PARAMETERS:
            raise _unknown(name, known, "@" in query or re.search(r"password=.*&[^=&]+(&|$)", query) is not None)
    if not re.fullmatch(r"[\d,]*", str(options.get("port", ""))):
        raise UsageError("the PostgreSQL URL's parameter 'port' must be a number")
    return PostgresUrl({**options, **_hosts(hosts, str(options.get("port", "")))}, is_pooled)


def _with_spaces(options: str) -> str:
    """SQLAlchemy writes a space as a plus. But a plus is itself beside a `%20`, and in a time zone such as `GMT+3`."""
    return options if "%20" in options else re.sub(r"\+(?!\d)", " ", options)


def _hosts(hosts: list[str], port: str) -> dict[str, str]:
    """SQLAlchemy repeats `host=name:port` for each server, where libpq takes two lists."""
    if not hosts:
        return {}
    found = [re.fullmatch(r"(?:\[(.*)\]|([^:]*)):(\d+)", host) for host in hosts]
    if not any(found):
        return {"host": ",".join(hosts)}
    names = [(each[1] or each[2]) if each else host for each, host in zip(found, hosts, strict=True)]
    return {"host": ",".join(names), "port": ",".join(each[3] if each else port for each in found)}


def _check_schema(name: str, value: str, schema: str) -> None:
    """Tools add `schema=public` by themselves. Any other schema may be meant to keep two engines apart."""
    if value not in ("public", schema):
        raise UsageError(
            f"the PostgreSQL URL has {name}={value!r:.70}, but the engine's schema is {schema!r}; "
            "give the engine that schema, or remove the parameter"
        )


def _unknown(name: str, known: set[str], may_be_password: bool) -> UsageError:
    if may_be_password:
        return UsageError(_UNREADABLE)
    fix = suggest(name, known) or "remove it"
    return UsageError(f"the PostgreSQL URL has the parameter {name!r:.40}, which perdure does not know; {fix}")
