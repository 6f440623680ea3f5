"""Connection strings: the forms that are read, those that are refused, and rewriting."""

import math
import pwd

import pytest

from trio_pgpool._config.dsn import Host, Keepalive, parse_dsn, replace_dsn


def parse(dsn, **environ):
    return parse_dsn(dsn, {"HOME": "/nonexistent", "PGSYSCONFDIR": "/nonexistent", **environ})


FORMS = [
    "postgresql://app:a%40b+c%20d@db:6432/shop?sslmode=require",
    "postgres://app:a%40b%2Bc%20d@db:6432/shop?sslmode=require&",
    "postgresql://app:a@b+c d@db:6432/shop?ssl=true",
    " postgresql://app:a%40b+c%20d@db:6432/shop?sslmode=require\r\n",
    "postgresql+asyncpg://app:a%40b+c%20d@db:6432/shop?ssl=require&prepared_statement_cache_size=0",
    "postgresql+psycopg2://app:a%40b+c%20d@/shop?host=db:6432&sslmode=require",
    "postgresql://?host=db&port=6432&user=app&password=a@b+c%20d&database=shop&requiressl=1",
    "host=db port=6432 user=app password='a@b+c d' dbname=shop sslmode=require",
    "\n host = db\tport='6432' user=app password=a@b+c\\ d dbname=shop\nsslmode=require\n",
]


@pytest.mark.parametrize("dsn", FORMS)
def test_every_form_gives_the_same_target(dsn):
    target = parse(dsn)
    assert target.hosts == (Host("db", 6432),)
    assert (target.user, target.password, target.database) == ("app", "a@b+c d", "shop")
    assert (target.tls.mode, target.startup) == ("require", {})
    assert target == parse(
        None,
        PGHOST="db",
        PGPORT="6432",
        PGUSER="app",
        PGPASSWORD="a@b+c d",
        PGDATABASE="shop",
        PGSSLMODE="require",
    )


@pytest.mark.parametrize("dsn", [None, "", " \n", "postgresql://", "postgresql:///"])
def test_defaults(dsn):
    target = parse(dsn, PGUSER="app", PGSSLMODE="")
    assert [host.name for host in target.hosts] == ["/var/run/postgresql", "/tmp", "localhost"]
    assert (target.database, target.password, target.connect_timeout) == ("app", None, None)
    assert (target.tls.mode, target.tls.direct) == ("prefer", False)
    assert (target.session_attrs, target.shuffle_hosts) == (None, False)
    assert target.keepalive == Keepalive(True, 10, 5, 3, None)


def test_a_process_without_a_user_name_is_told_to_give_one(monkeypatch):
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    assert parse("user=app").user == "app"
    with pytest.raises(ValueError, match="PGUSER"):
        parse("host=db")


@pytest.mark.parametrize(
    ("dsn", "hosts"),
    [
        ("postgresql://[::1]/shop", "[::1]:5432"),
        ("postgresql://[fe80::1%25eth0]:1,b:2,c", "[fe80::1%eth0]:1 b:2 c:5432"),
        ("postgresql://?host=::1&port=1", "[::1]:1"),
        ("postgresql://%2Frun%2Fpg:1/shop", "/run/pg/.s.PGSQL.1"),
        ("postgresql://old:1/shop?host=/run/pg/", "/run/pg/.s.PGSQL.1"),
        ("postgresql:///shop?host=/cloudsql/p:r:i", "/cloudsql/p:r:i/.s.PGSQL.5432"),
        ("postgresql+asyncpg:///shop?host=a:1&host=[::1]:2&host=c", "a:1 [::1]:2 c:5432"),
        ("postgresql:///shop?host=a,b&port=1,2", "a:1 b:2"),
        ("host='a, ::1' port=1", "a:1 [::1]:1"),
        ("host=a,b port=,2", "a:5432 b:2"),
        ("hostaddr=192.0.2.1", "192.0.2.1:5432"),
    ],
)
def test_hosts(dsn, hosts):
    assert " ".join(map(str, parse(dsn).hosts)) == hosts
    assert parse(replace_dsn(dsn)) == parse(dsn)


def test_hostaddr_pairs_with_host_and_means_tcp():
    hosts = parse("host=a,/run/pg,c hostaddr=192.0.2.1,::1,").hosts
    assert hosts == (Host("a", 5432, "192.0.2.1"), Host("/run/pg", 5432, "::1"), Host("c", 5432))
    assert not hosts[1].is_socket


def test_client_parameters():
    target = parse(
        "connect_timeout=3 keepalives=0 keepalives_idle=0 keepalives_interval=2 keepalives_count=4 "
        "tcp_user_timeout=900 target_session_attrs=standby load_balance_hosts=random"
    )
    assert target.keepalive == Keepalive(False, 0, 2, 4, 900)
    assert (target.connect_timeout, target.session_attrs) == (3, "standby")
    assert target.shuffle_hosts
    assert target.startup == {}
    assert parse("connect_timeout=0").connect_timeout == math.inf


def test_the_string_wins_over_the_environment_even_when_empty():
    target = parse("host=db password='' user=app", PGHOST="other", PGPORT="1", PGPASSWORD="x")
    assert (target.hosts, target.password) == ((Host("db", 1),), None)


def test_startup_holds_what_is_meant_for_the_server():
    target = parse(
        "postgresql://db?search_path=a&app.tenant=7&TimeZone=UTC&fallback_application_name=f",
        PGTZ="Asia/Tokyo",
        PGDATESTYLE="ISO",
        PGGEQO="default",
        PGOPTIONS="-c jit=off",
    )
    assert target.startup == {
        "search_path": "a",
        "app.tenant": "7",
        "TimeZone": "UTC",
        "datestyle": "ISO",
        "application_name": "f",
        "options": "-c jit=off",
    }
    assert parse("fallback_application_name=f", PGAPPNAME="a").startup == {"application_name": "a"}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("-c a=1  -cB=2=3 --c-d=4-5", {"a": "1", "b": "2=3", "c_d": "4-5"}),
        (r"-c a=x\ y\\ -c b=", {"a": "x y\\", "b": ""}),
        ("endpoint=for-a-proxy -c a=1 -c a=2", {"a": "2"}),
        ("-c jit=on", {}),
    ],
)
def test_the_settings_in_options_are_read_as_the_server_reads_them(options, expected):
    assert parse("JIT=off", PGOPTIONS=options).settings() == expected | {"jit": "off"}


@pytest.mark.parametrize("options", ["-c%20jit%3Doff", "-c jit=off", "-c+jit%3Doff"])
def test_options_in_a_url(options):
    assert parse(f"postgresql://db?options={options}").startup == {"options": "-c jit=off"}


@pytest.mark.parametrize(
    "name", ["tcp_keepalives_idle", "password_encryption", "role", "app.pass", "lock_timeout"]
)
def test_a_real_setting_is_no_near_miss(name):
    assert parse(f"{name}=1").startup == {name: "1"}


@pytest.mark.parametrize(
    "name",
    [
        *("sslMode", "SSLMODE", "ssl_mode", "ssl-mode", "ssl.mode", "slmode", "PGSSLMODE", "tls"),
        *("passwd", "pwd", "Password", "pasword", "channelbinding", "chanel_binding", "ssl_ca"),
        *("require_peer", "requireauth", "gssEncmode", "username", "targetSessionAttrs"),
    ],
)
def test_a_near_miss_does_not_become_a_setting(name):
    for dsn in (f"postgresql://db?{name}=require", f"{name}=require"):
        with pytest.raises(ValueError, match=f"unknown connection parameter {name}"):
            parse(dsn)


@pytest.mark.parametrize(
    ("name", "value", "variable"),
    [
        ("client_encoding", "LATIN1", "PGCLIENTENCODING"),
        ("gssdelegation", "1", "PGGSSDELEGATION"),
        ("gssencmode", "require", "PGGSSENCMODE"),
        ("min_protocol_version", "3.2", "PGMINPROTOCOLVERSION"),
        ("requirepeer", "postgres", "PGREQUIREPEER"),
        ("sslcertmode", "require", "PGSSLCERTMODE"),
        ("sslsni", "0", "PGSSLSNI"),
        ("oauth_issuer", "x", None),
        ("replication", "database", None),
        ("scram_client_key", "x", None),
    ],
)
def test_what_cannot_be_honoured_is_refused(name, value, variable):
    with pytest.raises(ValueError, match=rf"{name} \(from the connection string\).*cannot do"):
        parse(f"postgresql://db?{name}={value}")
    if variable:
        with pytest.raises(ValueError, match=rf"{name} \(from {variable}\).*cannot do"):
            parse("host=db", **{variable: value})


def test_harmless_values_pass():
    dsn = "channel_binding=prefer gssencmode=disable client_encoding=UTF8 sslsni=1 replication=off"
    assert parse(dsn, PGCHANNELBINDING="require") == parse("")


@pytest.mark.parametrize(
    ("dsn", "cause"),
    [
        ("mysql://db/shop", "neither a postgresql:// URL"),
        ("host='db", "single quotes"),
        ("user= dbname=shop", "has no value"),
        ("postgresql://::1/shop", "brackets"),
        ("postgresql://db/shop#main", "%23"),
        ("postgresql://db?sslmode", "without an ="),
        ("postgresql://db?=1", "name"),
        ("postgresql://db?sslmode=", "sslmode .* must be one of"),
        ("postgresql://db?ssl=true&sslmode=disable", "contradict"),
        ("postgresql://db/shop&sslmode=require", "dbname .* another parameter"),
        ("postgresql://db?application_name=a?sslmode=require", "another parameter"),
        ("postgresql://db/shop%00user%00admin", "NUL"),
        ("dbname=shop\0user", "NUL"),
        ("host=db:5432", "host .* must be"),
        ("port=65536", "port .* must be"),
        ("host=a,b,c port=1,2", "2 entries for 3 hosts"),
        ("hostaddr=db", "numeric"),
        ("connect_timeout=nan", "number of seconds"),
        ("keepalives_idle=1m", "whole number"),
        ("target_session_attrs=master", "must be one of"),
    ],
)
def test_an_error_names_its_cause(dsn, cause):
    with pytest.raises(ValueError, match=cause):
        parse(dsn)


def test_bytes_are_no_connection_string():
    with pytest.raises(TypeError, match="not bytes"):
        parse(b"host=db")


@pytest.mark.parametrize("dsn", FORMS)
def test_replacing_changes_only_what_is_named(dsn):
    replaced = replace_dsn(dsn, dbname="a b/'c", host="::1", port="1")
    assert replaced.startswith("postgres") == ("://" in dsn)
    assert parse(replaced) == parse(f"{FORMS[-1]} dbname='a b/\\'c' host=::1 port=1")


@pytest.mark.parametrize(
    ("dsn", "keywords", "expected"),
    [
        ("postgres://u@db/a", {"dbname": "b"}, "postgres://u@db/b"),
        ("postgresql://", {"port": "1"}, "postgresql:///?port=1"),
        ("postgresql://a,b/d", {"host": "/run/pg"}, "postgresql://%2Frun%2Fpg/d"),
        ("postgresql://a:1,b:2/d", {"port": "3"}, "postgresql://a:3,b:3/d"),
        (
            "postgresql+asyncpg:///d?host=a:1&ssl=require&statement_cache_size=0",
            {},
            "postgresql://a:1/d?sslmode=require",
        ),
        ("host=a hostaddr=192.0.2.1 service=s", {"host": "b"}, "host=b service=s"),
    ],
)
def test_a_replaced_string_is_plain_libpq(dsn, keywords, expected):
    assert replace_dsn(dsn, **keywords) == expected


def test_channel_binding_has_libpqs_modes_and_default():
    assert parse_dsn("", {}).channel_binding == "prefer"
    for mode in ("disable", "prefer", "require"):
        assert parse_dsn("", {"PGCHANNELBINDING": mode}).channel_binding == mode
        target = parse_dsn(f"postgresql://db?channel_binding={mode}", {"PGCHANNELBINDING": "x"})
        assert (target.channel_binding, target.startup) == (mode, {})
    with pytest.raises(ValueError, match=r"channel_binding \(from PGCHANNELBINDING\) must be one"):
        parse_dsn("", {"PGCHANNELBINDING": "required"})
