-- The service's pool runs as this role, because a superuser and a table's owner bypass policies.
do $$ begin create role notes_app; exception when duplicate_object then end $$;
grant notes_app to current_user;

create table notes (
    id bigint generated always as identity primary key,
    -- A setting that was reset reads as '', which nullif turns into no tenant at all.
    tenant text not null default nullif(current_setting('app.tenant', true), ''),
    title text not null,
    unique (tenant, title) deferrable initially deferred  -- checked at COMMIT
);
alter table notes enable row level security;
create policy own_notes on notes using (tenant = nullif(current_setting('app.tenant', true), ''));
grant select, insert on notes to notes_app;
