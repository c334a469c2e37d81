-- perkey's tables and functions, format 1. Times are microseconds on the server's clock; keys are UTF-8.
create schema if not exists @schema@;

-- Each key belongs to one of 64 stripes. A write locks its key's stripe, and takes its numbers from the counter.
create table @schema@.stripes (
  number integer primary key,
  counter bigint not null default 0,
  longest_ttl bigint not null default 0,
  epoch text not null
) with (fillfactor = 20);

-- Holders and waiters. No other column may get a unique index: its updates would then wait for a fence.
create table @schema@.entries (
  key bytea,
  id text collate "C",
  arrival bigint not null,
  slots integer not null,
  token bigint,            -- null while it waits
  beat bigint not null,    -- the time of its last renewal
  changed bigint not null, -- the counter at its last other change
  ttl bigint,              -- null for a lasting claim
  until bigint,            -- when a lasting claim ends by itself
  revoked boolean not null default false,
  dismissed boolean not null default false,
  latest boolean not null,
  holder bytea not null,
  primary key (key, id)
);

create table @schema@.records (key bytea primary key, success bytea, runs bytea);

-- Requests that were withdrawn while a copy might still be on its way.
create table @schema@.tombstones (id text collate "C" primary key, created bigint not null);

create function @schema@.clock() returns bigint language sql as $$
  select (pg_catalog.date_part('epoch', pg_catalog.clock_timestamp()) * 1e6::float8)::bigint
$$;

-- Changes with a promotion, a point-in-time recovery and a restored dump. It fails on a standby.
create function @schema@.epoch() returns text language plpgsql as $$
begin
  return concat('failover-', substr(pg_walfile_name(pg_current_wal_lsn()), 1, 8), '-',
    (pg_control_system()).system_identifier, '-', '@schema@.stripes'::regclass::oid);
end $$;

insert into @schema@.stripes (number, epoch) select n, @schema@.epoch() from pg_catalog.generate_series(0, 63) n;

-- Raises an error unless the token holds the key. The claim then cannot end before the caller's transaction does.
create function @schema@.fence(key text, token bigint) returns void
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
  perform from @schema@.entries e
  where e.key = convert_to(fence.key, 'UTF8') and e.token = fence.token
    and (e.until is null or e.until > @schema@.clock())
  for key share;
  if not found then
    raise sqlstate 'PK001' using
      message = format('perkey: the token %s does not hold the key %L', coalesce(token::text, 'null'), key),
      hint = 'The claim has ended, and another holder may have started. Stop this work.';
  end if;
end $$;

-- The rest is for perkey's own use.

-- A key as of one moment: a row with a clock for the key itself, then its holders and the waiters that were asked for.
create function @schema@.read_v1(stripe integer, k bytea, up_to bigint, with_records boolean)
returns table (clock bigint, success text, runs text, id text, ttl bigint, arrival bigint, slots integer,
  token bigint, beat bigint, revoked boolean, dismissed boolean, latest boolean, holder text)
language plpgsql stable as $$
begin
  clock := @schema@.clock();
  if stripe is not null then
    id := @schema@.epoch();
    perform from @schema@.stripes s where s.number = stripe and s.epoch = id;
    if found then
      id := null;
    else
      select max(s.longest_ttl) into ttl from @schema@.stripes s;
    end if;
  end if;
  if with_records then
    select encode(r.success, 'hex'), encode(r.runs, 'hex') into success, runs from @schema@.records r where r.key = k;
  end if;
  return next;
  return query
    select null::bigint, null::text, null::text, e.id::text collate "default", e.ttl, e.arrival, e.slots, e.token,
      e.beat, e.revoked, e.dismissed, e.latest, encode(e.holder, 'hex')
    from @schema@.entries e
    where e.key = k and (e.arrival <= up_to or e.token is not null or e.latest)
    order by e.arrival limit 10001;
end $$;

-- The next 500 keys, or as many as make about 4 MiB.
create function @schema@.page_v1(low bytea, high bytea) returns table (key bytea, more boolean)
language plpgsql stable as $$
begin
  perform @schema@.epoch();
  return query
    with sizes as (
      (select e.key, sum(octet_length(e.holder)) as bytes from @schema@.entries e
       where e.key >= low and e.key < high group by 1 order by 1 limit 501)
      union all
      (select r.key, coalesce(octet_length(r.success), 0) + coalesce(octet_length(r.runs), 0) from @schema@.records r
       where r.key >= low and r.key < high order by 1 limit 501)
    ), keys as (
      select s.key, sum(sum(s.bytes)) over w - sum(s.bytes) as before, lead(s.key) over w is not null as more
      from sizes s group by s.key window w as (order by s.key)
    )
    select k.key, k.more from keys k where k.before < 4194304 order by k.key limit 500;
end $$;

-- For a free key the verdict has the token and the time, which are all that a read would add.
create function @schema@.join_v1(stripe integer, k bytea, channel text, new_id text, new_slots integer,
  new_ttl bigint, is_latest boolean, new_holder bytea, only_if_free boolean) returns text language plpgsql as $$
declare
  now bigint := @schema@.clock();
  tick bigint;
  stored_epoch text;
  is_free boolean;
begin
  update @schema@.stripes set counter = greatest(counter + 1, now), longest_ttl = greatest(longest_ttl, new_ttl)
  where number = stripe returning counter, epoch into strict tick, stored_epoch;
  perform from @schema@.entries where key = k limit 1;
  is_free := not found and stored_epoch = @schema@.epoch();
  if not is_free then
    update @schema@.entries set beat = greatest(beat + 1, now) where key = k and id = new_id;
    if found then
      return 'applied';
    elsif only_if_free or exists (select from @schema@.entries where key = k and slots <> new_slots) then
      return 'conflict';
    end if;
  end if;
  insert into @schema@.entries (key, id, arrival, slots, token, beat, changed, ttl, latest, holder)
  select k, new_id, tick, new_slots, case when is_free then tick end, now, tick, new_ttl, is_latest, new_holder
  where not exists (select from @schema@.tombstones where id = new_id);
  if found and is_free then
    return concat('granted ', tick, ' ', now);
  end if;
  return case when found then 'applied' else 'conflict' end;
end $$;

-- Locks the stripe, and gives a number above all that it has given.
create function @schema@.tick_v1(stripe integer) returns bigint language plpgsql as $$
declare
  tick bigint;
begin
  update @schema@.stripes set counter = greatest(counter + 1, @schema@.clock())
  where number = stripe returning counter into strict tick;
  return tick;
end $$;

create function @schema@.grant_v1(stripe integer, k bytea, channel text, own_id text, new_holder bytea)
returns text language plpgsql as $$
declare
  tick bigint := @schema@.tick_v1(stripe);
begin
  if not exists (select from @schema@.entries where key = k and id = own_id) then
    return 'missing';
  elsif (select epoch from @schema@.stripes where number = stripe) <> @schema@.epoch() then
    return 'conflict';
  end if;
  update @schema@.entries set token = coalesce(token, tick), holder = case when token is null then new_holder else holder end,
    beat = greatest(beat + 1, @schema@.clock()), changed = tick
  where key = k and id = own_id;
  perform pg_notify(channel || own_id, '');
  return 'applied';
end $$;

-- A beat is a time so that it still rises on a server that has forgotten the last ones. An observer would take a beat
-- that it has seen before for one that stands still.
create function @schema@.renew_v1(keys bytea[], ids text[]) returns table (renewed text, is_revoked boolean)
language plpgsql as $$
declare
  own record;
begin
  -- Rows are locked in one order, here and in mark_v1.
  for own in select * from unnest(keys, ids) u (key, id) order by u.key, u.id collate "C" loop
    update @schema@.entries set beat = greatest(beat + 1, @schema@.clock())
    where key = own.key and id = own.id returning id, revoked into renewed, is_revoked;
    if found then
      return next;
    end if;
  end loop;
end $$;

create function @schema@.mark_v1(stripe integer, k bytea, channel text, ids text[], dismiss boolean)
returns text language plpgsql as $$
declare
  tick bigint := @schema@.tick_v1(stripe);
  marked text;
begin
  for marked in select id from unnest(ids) id order by id collate "C" loop
    update @schema@.entries set revoked = true, dismissed = dismissed or dismiss, changed = tick
    where key = k and id = marked;
    perform pg_notify(channel || marked, '') where found;
  end loop;
  return 'applied';
end $$;

create function @schema@.restate_v1(stripe integer, k bytea, channel text, own_id text, new_holder bytea,
  lasting boolean, new_until bigint) returns text language plpgsql as $$
declare
  tick bigint := @schema@.tick_v1(stripe);
begin
  update @schema@.entries set holder = new_holder, beat = greatest(beat + 1, @schema@.clock()), changed = tick,
    ttl = case when not lasting then ttl end, revoked = revoked and not lasting,
    until = case when lasting or ttl is null then new_until end
  where key = k and id = own_id;
  if not found then
    return 'missing';
  end if;
  perform pg_notify(channel || own_id, '');
  return 'applied';
end $$;

-- An entry under a fence is locked, and stays.
create function @schema@.remove_v1(stripe integer, k bytea, channel text, ids text[], beats bigint[])
returns text language plpgsql as $$
declare
  current_epoch text := @schema@.epoch();
  verdict text := 'conflict';
begin
  if current_epoch = any (ids) then
    perform from @schema@.stripes order by number for no key update;
    update @schema@.stripes set epoch = current_epoch;
    verdict := 'applied';
  end if;
  perform @schema@.tick_v1(stripe);
  for i in 1 .. cardinality(ids) loop
    perform from @schema@.entries where key = k and id = ids[i] and beat <= beats[i] for update skip locked;
    if found then
      delete from @schema@.entries where key = k and id = ids[i];
      perform pg_notify(channel || ids[i], ''), pg_notify(channel, '');
      verdict := 'applied';
    end if;
  end loop;
  return verdict;
end $$;

-- `seen` and `wanted` are each a success and the runs. The stripe must be locked.
create function @schema@.swap_v1(k bytea, seen bytea[], wanted bytea[]) returns boolean language plpgsql as $$
begin
  if coalesce((select array[success, runs] from @schema@.records where key = k), '{null,null}') <> seen then
    return false;
  elsif wanted[1] is null and wanted[2] is null then
    delete from @schema@.records where key = k;
  else
    insert into @schema@.records (key, success, runs) values (k, wanted[1], wanted[2])
    on conflict (key) do update set success = excluded.success, runs = excluded.runs;
  end if;
  return true;
end $$;

create function @schema@.record_v1(stripe integer, k bytea, channel text, own_id text, own_arrival bigint,
  seen bytea[], wanted bytea[]) returns text language plpgsql as $$
begin
  perform @schema@.tick_v1(stripe);
  if own_id is not null
    and not exists (select from @schema@.entries where key = k and id = own_id and arrival = own_arrival) then
    return 'missing';
  end if;
  return case when @schema@.swap_v1(k, seen, wanted) then 'applied' else 'conflict' end;
end $$;

create function @schema@.leave_v1(stripe integer, k bytea, channel text, own_id text, own_arrival bigint,
  defeat boolean, seen bytea[], wanted bytea[]) returns text language plpgsql as $$
declare
  own @schema@.entries;
begin
  perform from @schema@.stripes where number = stripe for no key update;
  if defeat then
    -- No copy is an hour late. One that was would only be removed as dead.
    delete from @schema@.tombstones where id in (
      select id from @schema@.tombstones where created < @schema@.clock() - 3600000000 for update skip locked);
    insert into @schema@.tombstones values (own_id, @schema@.clock()) on conflict do nothing;
  end if;
  select * into own from @schema@.entries where key = k and id = own_id for update skip locked;
  if not found then
    perform from @schema@.entries where key = k and id = own_id and ttl is not null;
    return case when found then 'conflict' else 'missing' end;
  elsif own.ttl is null or own.arrival <> own_arrival then
    return 'missing';
  elsif wanted is not null then
    if not @schema@.swap_v1(k, seen, wanted) then
      return 'conflict';
    end if;
  end if;
  delete from @schema@.entries where key = k and id = own_id;
  -- Commits that notify take turns across the whole server, so a claim that nobody awaits does not.
  perform from @schema@.entries where key = k limit 1;
  if found or own.revoked then
    perform pg_notify(channel || own_id, ''), pg_notify(channel, '');
  end if;
  return 'applied';
end $$;

-- For each entry, a number that changes with anything but a renewal. For a null id, one that changes with the queue.
create function @schema@.poll_v1(keys bytea[], ids text[]) returns setof numeric language plpgsql stable as $$
begin
  perform @schema@.epoch();
  return query
    select case when u.id is null then (select sum(e.arrival) from @schema@.entries e where e.key = u.key)
      else (select e.changed from @schema@.entries e where e.key = u.key and e.id = u.id) end
    from unnest(keys, ids) with ordinality u (key, id, position) order by u.position;
end $$;

-- A role other than the owner needs:
--   to call fence:   grant usage on schema @schema@ to ROLE;
--   to read, also:   grant select on all tables in schema @schema@ to ROLE;
--   to claim, also:  grant insert, update, delete on all tables in schema @schema@ to ROLE;
