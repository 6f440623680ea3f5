create role app login password :'password';
create role writer login password :'password';
create role clerk;
grant clerk to app;

create table accounts (
    tenant int, id int, balance bigint not null, audited bigint not null, primary key (tenant, id)
);
insert into accounts
select tenant, id, :opening, :opening
from generate_series(1, :tenants) tenant, generate_series(1, :accounts) id;

-- No keys on these two: a row written twice must be there to be found.
create table transfers (id bigint, tenant int, payer int, payee int, amount int);
create table ticks (position bigint generated always as identity, number bigint, key text);
create sequence litter_numbers;
create table decrees (number bigint, token bigint);
grant select, insert on decrees to app;

alter table accounts enable row level security;
alter table transfers enable row level security;
create policy own on accounts using (tenant = nullif(current_setting('app.tenant', true), '')::int);
create policy own on transfers using (tenant = nullif(current_setting('app.tenant', true), '')::int);
grant select, update on accounts to app, clerk;
grant select, insert on transfers to app, clerk;
grant usage on litter_numbers to app, clerk;
grant select, insert on ticks to writer;

create function has_currval() returns bool language plpgsql as $$
begin
    return currval('litter_numbers') is not null;
exception when object_not_in_prerequisite_state then
    return false;
end $$;

-- Raises unless the session is as good as new and shows just this tenant's rows (null: none).
create function inspect(me int) returns void language plpgsql as $$
declare
    litter text := concat_ws(', ',
        case when current_setting('app.litter', true) <> '' then 'a custom setting' end,
        case when current_setting('lock_timeout') <> '0' then 'lock_timeout' end,
        case when current_user <> session_user then 'a role' end,
        case when to_regclass('pg_temp.litter') is not null then 'a temporary table' end,
        case when has_currval() then 'currval' end,
        (select 'an advisory lock' from pg_locks
         where locktype = 'advisory' and pid = pg_backend_pid() limit 1),
        (select 'LISTEN' from pg_listening_channels() limit 1),
        (select 'a held cursor' from pg_cursors where is_holdable limit 1),
        (select 'a prepared statement' from pg_prepared_statements
         where from_sql or me is null limit 1));
    seen int[] := array(select distinct tenant from accounts);
begin
    if seen <> array_remove(array[me], null) then
        raise 'tenant % saw the rows of %', me, seen using errcode = 'SK001';
    elsif litter <> '' then
        raise 'inherited %', litter using errcode = 'SK002';
    end if;
end $$;

create function transfer(number bigint, me int, payer int, payee int, amount int, pause float8)
returns void language sql as $$
    insert into transfers values (number, me, payer, payee, amount);
    update accounts set balance = balance - amount where id = payer;
    select pg_sleep(pause);
    update accounts set balance = balance + amount where id = payee;
$$;

create function maybe_transfer(
    number bigint, me int, payer int, payee int, amount int, pause float8, writes bool
) returns bigint language plpgsql as $$
begin
    perform inspect(me);
    if writes then
        perform transfer(number, me, payer, payee, amount, pause);
    end if;
    return number;
end $$;

-- The same, but nothing in the catalog shows that it can write.
create function looks_harmless(
    number bigint, me int, payer int, payee int, amount int, pause float8, writes bool
) returns bigint language plpgsql stable as $$
begin
    execute 'select may' || 'be_tran' || 'sfer($1, $2, $3, $4, $5, $6, $7)' into number
    using number, me, payer, payee, amount, pause, writes;
    return number;
end $$;

-- Each value is 1000 * tenant + id. The types of the last two columns keep changing.
create table facts (
    tenant int, id int, fixed int, shifting int, rewritten int, primary key (tenant, id)
);
insert into facts
select tenant, id, value, value, value from accounts, lateral (select 1000 * tenant + id) v(value);
alter table facts enable row level security;
create policy own on facts using (tenant = nullif(current_setting('app.tenant', true), '')::int);
grant select, update on facts to app;
