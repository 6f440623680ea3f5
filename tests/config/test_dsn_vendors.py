"""A string that is pasted from a vendor's dashboard means here what it means there."""

import asyncpg
import pytest

from trio_pgpool import open_pool
from trio_pgpool._config import Host, parse_dsn, replace_dsn

from ..support import database_of

URL = "postgresql://app:pw@db/shop"
JDBC = "jdbc:postgresql://db/shop?user=app&password=pw"
SOCKET = "/cloudsql/project:region:instance"


@pytest.mark.parametrize(
    ("pasted", "meaning"),
    [
        ("?sslmode=require&supa=base-pooler.x", "?sslmode=require"),
        ("?connection_limit=1&pool_timeout=0&socketTimeout=5&pgbouncer=false", ""),
        ("?sslmode=no-verify&uselibpqcompat=true", "?sslmode=require"),
        ("?schema=My%22Shop,a", '?search_path="My""Shop,a"'),
        ("?sslaccept=strict", "?sslrootcert=system"),
        ("?sslmode=require&sslaccept=strict&sslcert=ca", "?sslmode=verify-full&sslrootcert=ca"),
        ("?sslaccept=strict&sslcert=c&sslkey=k", "?sslrootcert=system&sslcert=c&sslkey=k"),
        ("?sslmode=require&sslaccept=accept_invalid_certs&sslcert=ca", "?sslmode=require"),
        ("?sslmode=verify-full&sslaccept=accept_invalid_certs", "?sslmode=verify-full"),
        ("?sslmode=disable&sslaccept=strict", "?sslmode=disable"),
        ("&sslmode=require&channelBinding=require", "?sslmode=require&channel_binding=require"),
        ("&ssl=true", "?sslmode=verify-full"),
        ("&ssl=true&sslmode=require", "?sslmode=require"),
        ("&ssl=false&prepareThreshold=0&reWriteBatchedInserts=true&readOnly=false", ""),
        ("&ssl&sslfactory=org.postgresql.ssl.NonValidatingFactory", "?sslmode=require"),
        ("&ssl=true&sslfactory=org.postgresql.ssl.DefaultJavaSSLFactory", "?sslrootcert=system"),
        ("&currentSchema=a,b&ApplicationName=x+y", "?search_path=a,b&application_name=x%20y"),
        ("&targetServerType=preferSecondary", "?target_session_attrs=prefer-standby"),
        ("&loadBalanceHosts=true&tcpKeepAlive=true", "?load_balance_hosts=random"),
        ("&connectTimeout=3&loginTimeout=9", "?connect_timeout=3"),
        ("?command_timeout=60", "?statement_timeout=60000"),
        ("?command_timeout=1.1", "?statement_timeout=1100"),
        ("?command_timeout=1e-9", "?statement_timeout=1"),
        ("?command_timeout=1e99", "?statement_timeout=2147483647"),
        ("?command_timeout=0&socket_timeout=", ""),
        ("?socket_timeout=5", "?statement_timeout=5000"),
        ("?query_timeout=250&command_timeout=1", "?statement_timeout=250"),
        ("&queryTimeout=3", "?statement_timeout=3000"),
        ("?command_timeout=5&statement_timeout=2s", "?statement_timeout=2s"),
        ("?command_timeout=5&Statement_Timeout=1min", "?statement_timeout=5000"),
        ("?command_timeout=5&statement_timeout=0", "?statement_timeout=5000"),
        ("?command_timeout=0&statement_timeout=7", "?statement_timeout=7"),
        ("&readOnly=true", "?default_transaction_read_only=true"),
    ],
)
def test_a_parameter_keeps_its_meaning(pasted, meaning):
    dsn = (JDBC if pasted.startswith("&") else URL) + pasted
    assert parse_dsn(dsn, {}) == parse_dsn(URL + meaning, {})
    assert parse_dsn(replace_dsn(dsn), {}) == parse_dsn(dsn, {})


def test_jdbcs_other_forms():
    assert parse_dsn("jdbc:postgresql:shop?user=app", {}) == parse_dsn(
        "host=localhost dbname=shop user=app", {}
    )
    target = parse_dsn("jdbc:postgresql://a:1,b:2/shop?user=me@corp&password=p@ss%2B", {})
    assert target.hosts == (Host("a", 1), Host("b", 2))
    assert (target.user, target.password) == ("me@corp", "p@ss+")


@pytest.mark.parametrize("name", ["unix_sock", "host"])
@pytest.mark.parametrize(("file", "port"), [("/.s.PGSQL.6432", 6432), ("", 5432)])
def test_cloud_sqls_socket(name, file, port):
    target = parse_dsn(f"postgresql+pg8000://app:pw@/shop?{name}={SOCKET}{file}", {})
    assert (target.hosts, target.startup) == ((Host(SOCKET, port),), {})


def test_pgbouncer_true_names_a_pooler_and_false_leaves_it_to_be_detected():
    target = parse_dsn(URL + "?pgbouncer=true", {})
    assert (target.pooler, target.startup) == (True, {})
    assert parse_dsn(URL + "?pgbouncer=false", {}).pooler is None


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("pgbouncr=true", "pgbouncr: did you mean pgbouncer"),
        ("shema=shop", "shema: did you mean schema"),
        ("currentschema=shop", "did you mean currentSchema"),
        ("conection_limit=1", "did you mean connection_limit"),
        ("unix_socket=/x", "did you mean unix_sock"),
        ("pgbouncer=yes", "pgbouncer .* must be one of true, false"),
        ("comand_timeout=1", "did you mean command_timeout"),
        ("command_timeout=5s", "command_timeout .* must be a number of seconds"),
        ("command_timeout=-1", "command_timeout .* must be a number of seconds"),
        ("queryTimeout=nan", "queryTimeout .* must be a number of seconds"),
        ("command_timeout=1&statement_timeout=soon", "statement_timeout must be a duration"),
        ("schema=", "schema is empty"),
        ("schema=a&search_path=b", "schema and search_path contradict"),
        ("sslaccept=stirct", "sslaccept must be"),
        ("sslaccept=strict&sslmode=allow", "sslmode"),
        ("sslidentity=me.p12", "convert it to PEM"),
        ("cloudSqlInstance=a:b:c", "Auth Proxy"),
        ("sslfactory=com.example.Pinned", "sslfactory"),
    ],
)
@pytest.mark.parametrize("start", [URL, "jdbc:postgresql://db/shop"])
def test_a_mistake_is_refused_by_name(start, query, message):
    with pytest.raises(ValueError, match=message):
        parse_dsn(f"{start}?{query}", {})


def test_no_setting_that_a_client_may_send_is_taken_for_a_typo(pg_server):
    names = pg_server.sql("select name from pg_settings where context in ('user', 'superuser')")
    for name in set(names.split()) - {"client_encoding", "tcp_user_timeout"}:
        assert parse_dsn(f"{name}=1", {}).startup == {name: "1"}


async def test_prismas_string_logs_in_and_finds_its_schema(dsn, admin):
    await admin.execute('create schema "Shop"; create table "Shop".items as select 7 as id')
    pasted = dsn + "?pgbouncer=true&connection_limit=1&pool_timeout=20&schema=Shop&supa=base.x"
    async with open_pool(pasted, size=1) as pool:
        assert await pool.fetchval("select id from items") == 7


async def test_command_timeout_stops_each_statement(dsn):
    async with open_pool(dsn + "?command_timeout=0.25", size=1) as pool:
        for _ in range(2):  # also after the connection has been reset
            with pytest.raises(asyncpg.QueryCanceledError, match="statement timeout"):
                await pool.execute("select pg_sleep(30)")
        longer = {"statement_timeout": "1min"}
        assert await pool.fetchval("show statement_timeout", settings=longer) == "1min"


@pytest.mark.parametrize(("explicit", "shortest"), [("20s", "20s"), ("1min", "30s")])
async def test_the_shorter_of_command_timeout_and_options_wins(dsn, explicit, shortest):
    pasted = f"{dsn}?command_timeout=30&options=-c%20statement_timeout%3D{explicit}"
    async with open_pool(pasted, size=1) as pool:
        assert await pool.fetchval("show statement_timeout") == shortest


async def test_jdbcs_and_cloud_sqls_strings_log_in(pg_server, pg_dsn):
    name, port = database_of(pg_dsn), pg_server.port
    login = f"user={pg_server.user}&password={pg_server.password}"
    for pasted in (
        f"jdbc:postgresql://{pg_server.host}:{port}/{name}?{login}&prepareThreshold=0",
        f"postgresql+pg8000:///{name}?{login}&unix_sock={pg_server.socket_dir}/.s.PGSQL.{port}",
    ):
        async with open_pool(pasted, size=1) as pool:
            assert await pool.fetchval("select current_database()") == name


@pytest.mark.parametrize(
    "query", ["supa=x?sslmode=verify-full", "pool_timeout=1;schema=shop", "schema=a?pgbouncer=true"]
)
def test_a_wrong_separator_loses_no_parameter(query):
    with pytest.raises(ValueError, match="another inside its value"):
        parse_dsn(f"{URL}?{query}", {})
