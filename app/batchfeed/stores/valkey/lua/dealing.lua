-- Draws: for plain dequeues, for steps, and for windows that a server then plans.

local function above_floor() return math.max(0, state.ready - (is_sealed() and 0 or state.floor)) end

-- How many records may be drawn by a caller who wants `count`. Sets `at_end` once nothing more can come.
local function drawable(count, or_fewer, asker)
  local ready = above_floor()
  if not is_sealed() then return ready >= count and ready or 0 end
  if ready >= count or (or_fewer and ready > 0) then return ready end
  reply.at_end = state.holds == 0
  for _, consumer in ipairs(other_leased(asker)) do reply.at_end = reply.at_end and consumer.held + consumer.pool == 0 end
  return 0
end

-- A pool that another server is planning this moment is spared, or two could take it from each other for ever.
local function reclaim_pools(asker)
  if state.pooled > 0 and (is_sealed() or limit_reached()) then
    for _, consumer in ipairs(other_leased(asker)) do
      if consumer.pool > 0 and (consumer.planner == args.server or now > consumer.planning_until) then unpool(consumer) end
    end
  end
end

function operations.draw()
  local name = 'hold:' .. args.request
  answer = call('HGET', PASSING, name) or ''
  if #answer > 0 then return end
  reclaim_pools()
  local count = math.min(args.count, drawable(args.count, args.or_fewer))
  if count > 0 and has_samples(count) then
    answer, state.holds = take_ready(count), state.holds + 1
    keep(name, answer, PRESENCE_MS)
  end
end

local function end_hold(hold)
  local entries = call('HGET', PASSING, 'hold:' .. hold)
  if entries then
    forget('hold:' .. hold)
    state.holds = state.holds - 1
  end
  return entries
end

function on_expiry.hold(hold) return_ready(end_hold(hold) or '') end

-- If the hold was not delivered, the blob has those of its entries whose payloads are lost.
operations.settle = once(function()
  local entries = end_hold(args.hold)
  if not entries then
    reply.overtaken = true
  elseif args.delivered then
    acknowledge(entries)
  else
    acknowledge(blob)
    return_ready(table.concat((sift(split(entries)))))
  end
end)

-- Runs an operation if the caller's step is still the next to deal, and the pool is as the caller last saw it.
local function dealing(operation)
  return seated(function(consumer)
    reply.overtaken = consumer.ended or args.step ~= consumer.next_step
      or (args.pool_version or consumer.pool_version) ~= consumer.pool_version
    if not reply.overtaken then operation(consumer) end
  end)
end

local function end_if_drained(consumer)
  if reply.at_end then
    unpool(consumer)
    consumer.ended = true
    moved(consumer)
  end
end

operations.deal = dealing(function(consumer)
  reclaim_pools(consumer.name)
  local ready = drawable(args.size, args.or_fewer, consumer.name)
  local size, shares = math.min(args.size, ready), {}
  local steps = math.max(1, math.min(args.steps, math.floor(math.floor(ready / args.size) / (1 + args.rivals))))
  end_if_drained(consumer)
  if ready == 0 or not has_samples(steps * size) then return end
  for rank = 1, consumer.world_size do
    shares[rank] = math.floor(size / consumer.world_size) + (rank <= size % consumer.world_size and 1 or 0)
  end
  local entries, span = take_ready(steps * size), size * state.width
  for step = 1, steps do hold_step(consumer, sub(entries, (step - 1) * span + 1, step * span), shares) end
  read_steps(consumer)
end)

operations.survey = dealing(function(consumer) reclaim_pools(consumer.name) end)

local function begin_planning(consumer) consumer.planner, consumer.planning_until = args.server, now + RECHECKS_MS end

operations.gather = dealing(function(consumer)
  begin_planning(consumer)
  local count = math.min(args.count, above_floor())
  if count > 0 and has_samples(count) then
    local entries = take_ready(count)
    save_pool(consumer, load_pool(consumer) .. entries, consumer.pool_bytes + weigh(entries))
  end
end)

operations.pool = dealing(function(consumer)
  begin_planning(consumer)
  answer = load_pool(consumer)
end)

-- The blob has the pool's entries in a new order: those too long, those of each step, and those left over.
operations.plan = dealing(function(consumer)
  local start = args.too_long * state.width + 1
  local too_long = sub(blob, 1, start - 1)
  for _, shares in ipairs(args.shares) do
    local stop = start
    for _, share in ipairs(shares) do stop = stop + share * state.width end
    hold_step(consumer, sub(blob, start, stop - 1), shares)
    start = stop
  end
  save_pool(consumer, sub(blob, start))
  consumer.carried, consumer.planning_until, reply.changed = consumer.pool, 0, true
  if args.too_long > 0 and args.as_error then
    hold_step(consumer, too_long, {})
  else
    consumer.skipped, state.skipped = consumer.skipped + args.too_long, state.skipped + args.too_long
    acknowledge(too_long)
  end
end)

operations.conclude = dealing(function(consumer)
  drawable(1, true, consumer.name)
  end_if_drained(consumer)
end)

