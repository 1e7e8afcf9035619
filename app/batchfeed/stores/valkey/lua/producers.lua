-- Enqueues, producers and the close.

local function load_producer(name)
  local saved = args.automatic and call('HGET', PASSING, 'producer:' .. name) or call('HGET', PRODUCERS, name)
  return saved and cjson.decode(saved) or { offset = 0 }
end

local function save_producer(name, producer)
  if not args.automatic then
    state.named = state.named + call('HSET', PRODUCERS, name, cjson.encode(producer))
    return
  end
  call('HSET', PASSING, 'producer:' .. name, cjson.encode(producer))
  call('ZADD', AUTOMATIC, state.enqueued, name)
  if call('ZCARD', AUTOMATIC) > args.max_automatic then
    call('HDEL', PASSING, 'producer:' .. call('ZPOPMIN', AUTOMATIC)[1])
  end
end

local function drop_report(name)
  for index = #state.reports, 1, -1 do
    if state.reports[index][1] == name then table.remove(state.reports, index) end
  end
end

function operations.producer() reply.producer = load_producer(args.producer) end

function operations.producers() reply.producers = call('HGETALL', PRODUCERS) end

function operations.claim()
  reply.producer = load_producer(args.producer)
  reply.producer.writer = args.writer
  save_producer(args.producer, reply.producer)
  reply.changed = true
end

function operations.finish()
  local producer = load_producer(args.producer)
  if not producer.finished then
    producer.finished, state.finished, reply.changed = true, state.finished + 1, true
    state.closed = state.closed or state.finished == state.producers
    save_producer(args.producer, producer)
    drop_report(args.producer)
  end
end

function operations.report()
  drop_report(args.producer)
  table.insert(state.reports, { args.producer, args.error })
  if #state.reports > args.max_reports then table.remove(state.reports, 1) end
end

-- A waiting enqueue is known to all servers: it holds up the end of a closed queue, and may go on at any of them.
local function is_in_time(waiter)
  return not state.closed or (waiter ~= nil and call('HEXISTS', PASSING, 'offer:' .. waiter) == 1)
end

local function keep_offer(waiter, milliseconds)
  if keep('offer:' .. waiter, args.server, milliseconds) then state.offers = state.offers + 1 end
end

function on_expiry.offer(waiter)
  if forget('offer:' .. waiter) then
    state.offers = state.offers - 1
    reply.changed = reply.changed or state.closed
  end
end

function operations.arrive()
  reply.in_time = is_in_time(args.waiter)
  if reply.in_time then keep_offer(args.waiter, PRESENCE_MS) end
end

function operations.depart()
  if call('HGET', PASSING, 'offer:' .. args.waiter) ~= args.server then return end
  if args.keep > 0 then keep_offer(args.waiter, args.keep) else on_expiry.offer(args.waiter) end
end

function operations.close()
  state.closed, state.error, reply.changed = true, state.error or args.error, true
  if args.cancel then
    for _, name in ipairs(call('ZRANGE', DEADLINES, 0, -1)) do
      if sub(name, 1, 6) == 'offer:' then on_expiry.offer(sub(name, 7)) end
    end
  end
end

-- Payloads are announced before they are written, so that the sweep leaves them alone.
function operations.stage()
  keep('stage:' .. args.request, '', REQUEST_MS)
  reply.in_time = is_in_time(args.waiter)
  reply.producer = args.producer and load_producer(args.producer)
end

-- Entries come with the ids that were next when they were staged, which another server may have used since.
local function numbered(entries)
  if read('>d', entries, 9) == state.enqueued then return entries end
  local list = split(entries)
  for index, entry in ipairs(list) do
    list[index] = sub(entry, 1, 8) .. pack('>d', state.enqueued + index - 1) .. sub(entry, 17)
  end
  return table.concat(list)
end

-- Add as many of the entries as fit, if all that the caller saw when it staged them still holds.
operations.commit = once(function()
  local producer = args.producer and load_producer(args.producer)
  local has_moved = producer and (producer.offset ~= args.offset or producer.writer ~= args.writer or producer.finished)
  if not forget('stage:' .. args.request) or has_moved or not is_in_time(args.waiter) then
    reply.overtaken = true
    return
  end
  local count, bytes, width = 0, 0, state.width
  state.refused_size, state.store_full_until = args.refused_size, args.store_full and now + PRESENCE_MS or nil
  for index = 1, math.min(#blob / width, state.capacity - state.ready) do
    local size = read('>I4', blob, (index - 1) * width + 29)
    if state.max_bytes and state.bytes + bytes + size > state.max_bytes then
      state.refused_size = size
      break
    end
    count, bytes = index, bytes + size
  end
  reply.accepted = count
  if count == 0 then return end
  local entries = numbered(sub(blob, 1, count * width))
  add_ready(entries)
  count_chunks(entries, 1)
  state.enqueued, state.bytes = state.enqueued + count, state.bytes + bytes
  state.last_enqueue_at, state.last_producer = now, args.producer
  if producer then
    producer.offset = producer.offset + count
    save_producer(args.producer, producer)
    drop_report(args.producer)
  end
end)

-- Which of the chunks in the blob no record and no enqueue refers to.
function operations.orphans()
  local orphans = {}
  for start = 1, #blob, 10 do
    local chunk = sub(blob, start, start + 9)
    local request = string.format('%08x%08x', read('>I4I4', chunk))
    if call('HEXISTS', CHUNKS, chunk) + call('HEXISTS', PASSING, 'stage:' .. request) == 0 then
      orphans[#orphans + 1] = chunk
    end
  end
  answer = table.concat(orphans)
end

