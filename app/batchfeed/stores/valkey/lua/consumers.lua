-- Consumers: their steps, acknowledgements and leases.

-- This changes when a replica takes over or the store restarts, either of which may have lost the latest writes.
local history
local function current_history()
  history = history or string.match(call('INFO', 'replication'), 'master_replid:(%x+)')
  return history
end

local function filled(count, value)
  local list = {}
  for index = 1, count do list[index] = value end
  return list
end

local consumers = {} -- Those that this script has loaded, and will save.

local function load_consumer(name)
  if consumers[name] == nil then
    local saved = call('HGET', CONSUMERS, name)
    local consumer = saved and cjson.decode(saved)
    if consumer and consumer.history ~= current_history() then
      -- A rank may hold later steps than these, whose numbers will be dealt again with other records. From now on
      -- it may only acknowledge what it has read here.
      consumer.history = current_history()
      consumer.seen = consumer.seen or filled(consumer.world_size, consumer.next_step)
    end
    consumers[name] = consumer
  end
  return consumers[name]
end

local function other_leased(asker)
  local found = {}
  for _, name in ipairs(call('HKEYS', CONSUMERS)) do
    local consumer = name ~= asker and load_consumer(name)
    if consumer and consumer.lease then found[#found + 1] = consumer end
  end
  table.sort(found, function(one, other) return one.generation < other.generation end)
  return found
end

-- A fetch that waits is a sign of life, however short the lease.
local function renew(consumer)
  if consumer.lease then
    consumer.server, consumer.missed = args.server, missed_by(args.server)
    listening.counted = math.min(listening.counted, math.ceil(consumer.lease / 4))
    call('ZADD', DEADLINES, math.max(now + consumer.lease, consumer.waiting_until or 0), 'lease:' .. consumer.name)
  else
    call('ZREM', DEADLINES, 'lease:' .. consumer.name)
  end
end

local function moved(consumer) reply.changed, reply.moved = true, consumer.name end

local function field(consumer, step) return consumer.generation .. ':' .. step end

-- A step is its bytes, the number of its shares, each share, and its entries. With no shares, every rank gets it all.
local function save_step(consumer, step, entries, shares)
  local bytes, parts = weigh(entries), {}
  for index, share in ipairs(shares) do parts[index] = pack('>I4', share) end
  call('HSET', STEPS, field(consumer, step), pack('>dI4', bytes, #shares) .. table.concat(parts) .. entries)
  consumer.held, consumer.held_bytes = consumer.held + #entries / state.width, consumer.held_bytes + bytes
end

local function load_step(consumer, step)
  local saved = call('HGET', STEPS, field(consumer, step))
  local bytes, count = read('>dI4', saved)
  local shares = {}
  for index = 1, count do shares[index] = read('>I4', saved, 9 + 4 * index) end
  return sub(saved, 13 + 4 * count), shares, bytes
end

local function hold_step(consumer, entries, shares)
  save_step(consumer, consumer.next_step, entries, shares)
  consumer.next_step = consumer.next_step + 1
  moved(consumer)
end

local function drop_steps(consumer, first, stop)
  local parts, total = {}, 0
  for step = first, stop - 1 do
    local entries, _, bytes = load_step(consumer, step)
    parts[#parts + 1], total = entries, total + bytes
    call('HDEL', STEPS, field(consumer, step))
  end
  local entries = table.concat(parts)
  consumer.held, consumer.held_bytes = consumer.held - #entries / state.width, consumer.held_bytes - total
  return entries, total
end

local function drop_acknowledged(consumer)
  local slowest = consumer.next_step
  for _, acked in ipairs(consumer.acked) do slowest = math.min(slowest, acked) end
  if slowest > consumer.first_step then acknowledge(drop_steps(consumer, consumer.first_step, slowest)) end
  consumer.first_step, reply.changed = slowest, true
end

local function load_pool(consumer) return call('HGET', STEPS, field(consumer, 'pool')) or '' end

local function save_pool(consumer, entries, bytes)
  if #entries > 0 then call('HSET', STEPS, field(consumer, 'pool'), entries) else call('HDEL', STEPS, field(consumer, 'pool')) end
  state.pooled = state.pooled + #entries / state.width - consumer.pool
  consumer.pool, consumer.pool_bytes = #entries / state.width, bytes or weigh(entries)
  consumer.pool_version = consumer.pool_version + 1
end

local function unpool(consumer)
  add_ready(load_pool(consumer))
  save_pool(consumer, '')
  consumer.carried = 0
end

local function empty(consumer)
  return_ready((drop_steps(consumer, consumer.first_step, consumer.next_step)))
  consumer.next_step = consumer.first_step
  unpool(consumer)
  moved(consumer)
end

local function regroup(consumer)
  -- The lost writes may have handed out the next few generations.
  if state.history ~= current_history() then state.generations = state.generations + 1000 end
  state.history, state.generations = current_history(), state.generations + 1
  consumer.history, consumer.generation, consumer.seen, consumer.ended = state.history, state.generations, nil, false
  consumer.spec, consumer.world_size, consumer.lease = args.spec, args.world_size, args.lease
  consumer.acked, consumer.asked = filled(args.world_size, consumer.first_step), filled(args.world_size, -1)
end

function operations.open()
  local consumer = load_consumer(args.consumer)
  if not consumer then
    consumer = {
      name = args.consumer, opened_by = args.request, fork_step = 0, first_step = 0, next_step = 0, skipped = 0,
      held = 0, held_bytes = 0, pool = 0, pool_bytes = 0, pool_version = 0, carried = 0,
    }
    regroup(consumer)
    consumer.fork_generation, consumers[args.consumer] = consumer.generation, consumer
  end
  renew(consumer)
end

-- The caller has checked the state against the consumer as it was a moment ago.
function operations.resume()
  local consumer = load_consumer(args.consumer)
  reply.overtaken = not consumer or consumer.generation ~= args.generation or consumer.history ~= args.history
    or (args.step or math.huge) < consumer.first_step
  if reply.overtaken then return end
  if args.step then
    for rank, acked in ipairs(consumer.acked) do consumer.acked[rank] = math.max(acked, args.step) end
    consumer.asked = filled(consumer.world_size, -1)
    drop_acknowledged(consumer)
  end
  if args.spec then
    empty(consumer)
    if consumer.fork_step ~= consumer.first_step then
      consumer.fork_step, consumer.fork_generation = consumer.first_step, consumer.generation
    end
    regroup(consumer)
  elseif args.rank then
    consumer.acked[args.rank + 1] = consumer.first_step
  end
  renew(consumer)
end

local function leave(name)
  local consumer = load_consumer(name)
  if consumer then empty(consumer) end
  consumers[name] = false
  call('ZREM', DEADLINES, 'lease:' .. name)
end

function operations.leave() leave(args.consumer) end

-- A trainer's heartbeats go to one server, so the lease is longer by the time for which that server has been silent.
function on_expiry.lease(name, deadline)
  local consumer = load_consumer(name)
  local missed = consumer and consumer.server and missed_by(consumer.server, DEAD_LEASES * (consumer.lease or 0))
  local later = missed and deadline + missed - consumer.missed
  if not later or later <= now then return leave(name) end
  consumer.missed = missed
  return later
end

function operations.consumer() load_consumer(args.consumer) end

function operations.count_consumers() reply.consumer_count = call('HLEN', CONSUMERS) end

function operations.status() reply.consumers = call('HVALS', CONSUMERS) end

-- Runs an operation if the caller's seat, step and acknowledgement are in order.
local function seated(operation)
  return function()
    local consumer = load_consumer(args.consumer)
    reply.refused = not consumer or consumer.generation ~= args.generation or args.rank >= consumer.world_size
    if reply.refused then return end
    local latest = consumer.seen and consumer.seen[args.rank + 1] or consumer.next_step
    reply.refused = math.max(args.step or 0, args.before or 0) > latest or (args.step or latest) < consumer.first_step
    if not reply.refused then operation(consumer) end
  end
end

local function ack(consumer)
  renew(consumer)
  if (args.before or 0) > consumer.acked[args.rank + 1] then
    consumer.acked[args.rank + 1] = args.before
    drop_acknowledged(consumer)
  end
end

local function read_steps(consumer)
  local parts, total, rank = {}, 0, args.rank + 1
  reply.counts = {}
  for step = args.step, math.min(consumer.next_step, args.step + args.max_steps) - 1 do
    local entries, shares, bytes = load_step(consumer, step)
    total = total + bytes / math.max(1, #shares)
    if #parts > 0 and total > args.max_bytes then break end
    if #shares > 1 then
      local before = 0
      for other = 1, rank - 1 do before = before + shares[other] end
      entries = sub(entries, before * state.width + 1, (before + shares[rank]) * state.width)
    end
    parts[#parts + 1], reply.counts[#parts + 1] = entries, #entries / state.width
  end
  if consumer.seen then consumer.seen[rank] = math.max(consumer.seen[rank], args.step + #parts) end
  consumer.waiting_until = #parts == 0 and not consumer.ended and now + RECHECKS_MS or nil
  renew(consumer)
  answer = table.concat(parts)
end

operations.ack, operations.read = seated(ack), seated(read_steps)

operations.begin_fetch = seated(function(consumer)
  consumer.asked[args.rank + 1] = args.step
  ack(consumer)
  read_steps(consumer)
end)

-- Take the entries in the blob, whose payloads are lost, out of a step.
operations.lose = once(seated(function(consumer)
  reply.lost = 0
  if args.step == consumer.next_step then return end
  local _, shares = load_step(consumer, args.step)
  local entries, start = drop_steps(consumer, args.step, args.step + 1), 1
  for rank, share in ipairs(shares) do
    shares[rank] = #sift(split(sub(entries, start, start + share * state.width - 1)))
    start = start + share * state.width
  end
  local kept, lost = sift(split(entries))
  save_step(consumer, args.step, table.concat(kept), shares)
  acknowledge(table.concat(lost))
  reply.lost = #lost
end))

-- Says, once a second, which enqueues and fetches are still waiting at a server, and which holds it is finishing.
function operations.tick()
  for _, waiter in ipairs(args.waiters) do
    if is_in_time(waiter) then keep_offer(waiter, PRESENCE_MS) end
  end
  for _, hold in ipairs(args.holds) do call('ZADD', DEADLINES, 'XX', now + PRESENCE_MS, 'hold:' .. hold) end
  reply.consumers = {}
  for _, name in ipairs(args.consumers) do
    local consumer = load_consumer(name)
    if consumer then
      consumer.waiting_until = now + RECHECKS_MS
      renew(consumer)
      table.insert(reply.consumers, cjson.encode(consumer))
    end
  end
end

