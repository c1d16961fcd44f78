"""Only the tests' own servers are connected to. Other URLs are only read."""

import re
import sqlite3
import traceback
from pathlib import Path

import psycopg
import pytest
import sqlalchemy

import perdure
from perdure.engine.store.urls import MEMORY, read_url
from tests.engine.charts import Flaky, counter, job

SHOP = {"user": "me", "password": "hunter2", "host": "db.example", "dbname": "shop"}
URL = "postgresql://me:hunter2@db.example/shop"
SOCKET = "/cloudsql/project:region:instance"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))


def options_of(url):
    return read_url(url, "perdure").options


@pytest.mark.parametrize(
    ("url", "more"),
    [
        # Django, with dj-database-url or django-environ.
        *((URL.replace("postgresql", scheme), {}) for scheme in ("postgres", "postgis", "pgsql", "psql", "timescale")),
        (f"{URL}?conn_max_age=600&ATOMIC_REQUESTS=True&sslmode=require", {"sslmode": "require"}),
        (f"{URL}?currentSchema=perdure", {}),
        ("postgres://me:hunter2@a:5432,b:5433/shop", {"host": "a,b", "port": "5432,5433"}),
        ("postgres:////var/run/postgresql/shop", {"host": "/var/run/postgresql", "user": None, "password": None}),
        # SQLAlchemy.
        (URL.replace("postgresql", "postgresql+psycopg2"), {}),
        (URL.replace("postgresql", "postgresql+asyncpg") + "?ssl=verify-full", {"sslmode": "verify-full"}),
        (f"{URL}?prepared_statement_cache_size=0", {}),
        (f"{URL}?options=-c+statement_timeout%3D5s", {"options": "-c statement_timeout=5s"}),
        ("postgresql://me:hunter2@/shop?host=a:1&host=[::1]:2&host=c", {"host": "a,::1,c", "port": "1,2,"}),
        ("postgresql://me:hunter2@/shop?host=a,b&port=1,2", {"host": "a,b", "port": "1,2"}),
        ("postgresql://me:two words@db.example/shop", {"password": "two words"}),
        # Prisma, Supabase and Neon.
        (f"{URL}?schema=public&connection_limit=5&pool_timeout=2&connect_timeout=9", {"connect_timeout": "9"}),
        (f"{URL}?sslmode=require&supa=base-pooler.x", {"sslmode": "require"}),
        (f"{URL}?workaround=supabase-pooler.vercel", {}),
        (f"{URL}?sslmode=require&channel_binding=require", {"sslmode": "require", "channel_binding": "require"}),
        (f"{URL}?options=endpoint%3Dep-cool-1", {"options": "endpoint=ep-cool-1"}),
        # Heroku, also for Node and Java, and as a file of secrets has it.
        (f"{URL}?sslmode=no-verify", {"sslmode": "require"}),
        (f"{URL}?sslmode=verify-full&ssl=true", {"sslmode": "verify-full"}),
        ("jdbc:postgresql://db.example/shop?user=me&password=hunter2&ssl=true", {"sslmode": "require"}),
        (f"{URL}\n", {}),
        # Cloud SQL, for psycopg, pg8000, dj-database-url and django-environ.
        (f"postgresql://me:hunter2@/shop?host={SOCKET}", {"host": SOCKET}),
        (f"postgresql+pg8000://me:hunter2@/shop?unix_sock={SOCKET}/.s.PGSQL.5432", {"host": SOCKET, "port": "5432"}),
        ("postgres://me:hunter2@%2Fcloudsql%2Fproject%3Aregion%3Ainstance/shop", {"host": SOCKET}),
        (f"postgres://me:hunter2@/{SOCKET}/shop", {"host": SOCKET}),
    ],
)
def test_a_postgres_url_means_what_its_tool_means(url, more):
    assert options_of(url) == {name: value for name, value in {**SHOP, **more}.items() if value is not None}


@pytest.mark.parametrize("password", ["p@ss/w:rd?#%&=", "two words+", "naïve"])
def test_a_sqlalchemy_object_keeps_every_character(password):
    query = {"host": ("a:1", "b:2"), "sslrootcert": "/my certs/a+b.pem", "options": "-c TimeZone=Etc/GMT+3"}
    url = sqlalchemy.URL.create("postgresql+psycopg", "me@corp", password, database="my shop", query=query)
    given = {"user": "me@corp", "password": password, "dbname": "my shop", "host": "a,b", "port": "1,2"}
    assert options_of(url) == {**query, **given}


def test_a_pooler_is_known_from_the_url():
    assert [read_url(URL + query, "perdure").is_pooled for query in ("", "?pgbouncer=true")] == [False, True]


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://",
        "postgresql:///shop",
        "postgresql://me@[::1]:5433/shop",
        "postgresql://me:a%40b%2Fc@a:1,b:2/my%20shop?target_session_attrs=read-write",
        "postgresql://me:a?b#c+d@db.example/shop",
        "postgresql://db.example/%2Fshop",
        "postgresql:///%2Fshop",
        "postgresql://%2Fvar%2Frun/shop",
        "postgresql:///shop?host=::1&port=5433&user=me@corp&password=a+b",
        "postgresql:///?service=shop&dbname=other",
        f"{URL}?host=other",
        f"{URL}?ssl=true",
        f"{URL}?requiressl=1",
        f"{URL}?requiressl=0",
        f"{URL}?application_name=a+b&sslrootcert=system&keepalives=0",
        f"{URL}?options=-c%20TimeZone%3DEtc/GMT+3",
        f"{URL}?options=-cTimeZone%3DEtc/GMT+3",
        f"{URL}?options=-c%20application_name%3Da+b",
    ],
)
def test_a_url_that_libpq_reads_keeps_its_meaning(url):
    """Release 0.1 gave its URLs to libpq as they were."""
    assert options_of(url) == psycopg.conninfo.conninfo_to_dict(url)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        (f"{URL}?sslmod=require", "'sslmod'.*did you mean 'sslmode'"),
        (f"{URL}?sslaccept=strict", "'sslaccept'"),
        (f"{URL}?schema=tenant", "schema='tenant'.*'perdure'"),
        (f"{URL}?port=hunter2", "'port' must be a number"),
        (f'"{URL}"', "remove the quotes"),
        ("postgresql://me:hunter2@x@db.example/shop", "percent-encode"),
        ("postgresql://me:x@hunter2@db.example/shop", "percent-encode"),
        ("postgresql://me:hunter2/x@db.example/shop", "percent-encode"),
        ("postgresql://me:1/x?hunter2@db.example/shop", "percent-encode"),
        ("postgresql://me:x@y?hunter2@db.example/shop", "percent-encode"),
        ("postgresql://me:x@y?schema=hunter2@db.example/shop", "percent-encode"),
        ("postgresql://me:hunter2%zz@db.example/shop", "percent-encode"),
        ("postgresql://me:hunter2/shop", "percent-encode"),
        ("postgresql://db.example/shop?password=x&hunter2", "percent-encode"),
        ("prisma+postgres://db.example/?api_key=hunter2", "looks like"),
        ("mysql://me:hunter2@db.example/shop", "looks like"),
        ("host=db.example password=hunter2", "looks like"),
        ("file:./dev.db", "looks like"),
        ("sqlite://me:hunter2@/shop.db", "relative path"),
        ("sqlite+pysqlcipher://:hunter2@/shop.db", "'pysqlcipher'"),
        ("sqlite+libsql:///shop.db", "'libsql'"),
        ("sqlite+libsql://db.example/?authToken=hunter2", "'libsql'"),
        ("sqlite:///shop.db?key=hunter2", "'key'"),
        ("sqlite:///file:shop.db?mode=ro&uri=true", "mode='ro'"),
        ("sqlite:///file:shop.db?immutable=1&uri=true", "'immutable'"),
    ],
)
def test_a_url_that_cannot_be_honoured_is_refused_with_the_cause_and_without_its_password(url, cause):
    with pytest.raises(perdure.UsageError, match=cause) as refusal:
        read_url(url, "perdure")
    assert "hunter2" not in "".join(traceback.format_exception(refusal.value))


def test_a_url_that_was_read_does_not_show_its_password():
    assert "hunter2" not in repr(read_url(URL, "perdure"))


def test_the_urls_of_several_tools_reach_one_postgres_database(postgres_url):
    plain = sqlalchemy.make_url(postgres_url)
    server = f"{plain.host}:{plain.port}"
    urls = [
        plain.set(drivername="postgresql+asyncpg", password="two words", query={"ssl": "disable"}),
        f"postgresql+psycopg://postgres@/{plain.database}?host={server}&host={server}",
        f"{postgres_url}?schema=public&pgbouncer=true&connection_limit=1",
        f"{postgres_url}?options=-c+statement_timeout%3D1min&conn_max_age=600".replace("postgresql", "postgis"),
    ]
    for count, url in enumerate(urls, 1):
        with perdure.Engine(url, [counter()]) as engine:
            assert engine.send("c", "ADD", start="counter").snapshot.context["n"] == count


@pytest.mark.parametrize(
    ("url", "file"),
    [
        ("sqlite:///shop.db?timeout=20", "shop.db"),
        ("sqlite:///HERE/shop.db?check_same_thread=False&cache=shared", "shop.db"),
        ("sqlite+aiosqlite:///./shop.db", "shop.db"),
        ("spatialite:///shop.db\n", "shop.db"),
        ("sqlite:///my%20shop.db", "my shop.db"),
        ("sqlite:///home%2Fshop.db", "home/shop.db"),
        ("sqlite:///100%.db", "100%.db"),
        ("sqlite:///~/shop.db", "home/shop.db"),
        ("sqlite:///file:shop.db?mode=rwc&uri=true", "shop.db"),
        ("sqlite:///file://HERE/shop.db?uri=true", "shop.db"),
        (sqlalchemy.URL.create("sqlite", database="my shop+.db", query={"timeout": "20"}), "my shop+.db"),
    ],
)
def test_a_sqlite_url_makes_the_file_that_it_means_and_no_other(tmp_path, url, file):
    Path("home").mkdir()
    with perdure.Engine(url.replace("HERE", str(tmp_path)) if isinstance(url, str) else url, [counter()]) as engine:
        engine.start("counter")
    assert [each for each in tmp_path.rglob("*") if each.is_file()] == [tmp_path / file]


@pytest.mark.parametrize(
    "url",
    [
        "sqlite://",
        "sqlite://:memory:",
        "sqlite:///:memory:?cache=shared",
        "sqlite:///file:shop?mode=memory&cache=shared&uri=true",
        sqlalchemy.make_url("sqlite:///:memory:"),
    ],
)
def test_a_url_of_memory_names_no_file(url):
    assert read_url(url, "perdure").path == MEMORY


def test_a_file_that_must_exist_is_not_made(tmp_path):
    with pytest.raises(perdure.StoreError, match="mode=rw"):
        perdure.Engine("sqlite:///file:shop.db?mode=rw&uri=true").list()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("scheme", "name"),
    [
        *(("sqlite", name) for name in ("a.db?timeout=20", "a.db?mode=ro", "a.db?x", "a%20b.db", "file:a.db", "a.db ")),
        *(("sqlite", name) for name in ("why?/a.db", "a%20b/a.db", "a%2Fb.db", ":memory:?cache=shared")),
        ("sqlite+libsql", "a.db"),
    ],
)
def test_a_file_that_the_first_release_made_under_the_whole_text_of_its_url_still_opens(scheme, name, caplog):
    with perdure.Engine("sqlite:///made.db", [counter()]) as engine:
        engine.start("counter", "old")
    Path(name).parent.mkdir(exist_ok=True)
    Path("made.db").rename(name)
    with perdure.Engine(f"{scheme}:///{name}") as engine:
        assert [each.id for each in engine.list()] == ["old"]
    assert ("keeps to the file" in caplog.text) == ("?" in Path(name).name)


@pytest.mark.parametrize("name", ["why?", "a%20b"])
def test_a_new_file_goes_into_a_folder_that_really_has_an_odd_name(tmp_path, name):
    Path(name).mkdir()
    assert read_url(f"sqlite:///{name}/shop.db", "perdure").path == str(tmp_path / name / "shop.db")


def test_an_old_sqlite_is_refused_on_connecting(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    monkeypatch.setattr(sqlite3, "sqlite_version", "3.34.1")
    engine = perdure.Engine("sqlite:///shop.db", [counter()])
    for call in (lambda: engine.start("counter"), engine.list, engine.work):
        with pytest.raises(perdure.StoreError, match=r"SQLite 3\.35 or newer.*3\.34\.1"):
            call()
    assert not list(tmp_path.iterdir())
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 35, 0))
    with engine:
        assert engine.start("counter").created


def test_no_sqlite_statement_has_numbered_parameters(monkeypatch, clock):
    """Python 3.12.3 takes them for named ones, and warns. The search of the source covers what does not run here."""
    statements, connect, numbered = set(), sqlite3.connect, re.compile(r"\?\d|\?\{")

    class Connection(sqlite3.Connection):
        def execute(self, sql, *parameters):
            statements.add(sql)
            return super().execute(sql, *parameters)

    monkeypatch.setattr(sqlite3, "connect", lambda *given, **options: connect(*given, factory=Connection, **options))
    with perdure.Engine("sqlite:///a.db", [job(job(Flaky(0), "child"))], limits={"work": 1}, clock=clock) as engine:
        engine.send("j", "PING", "e", start="job")
        engine.send_later("missing", "PING", after=0)
        engine.work(until_idle=True)
        engine.list(chart="job", id_prefix="j"), engine.history("j"), engine.dead_letters(), engine.verify()
        assert engine.purge(0) == 2
    assert len(statements) > 30 and not list(filter(numbered.search, statements))
    sources = (Path(perdure.__file__).parent / "engine").rglob("*.py")
    assert [each.name for each in sources if numbered.search(each.read_text())] == []
