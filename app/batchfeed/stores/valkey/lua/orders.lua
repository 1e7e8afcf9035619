-- The ready records. Entries sort by priority and then id, so a sorted set serves both FIFO and priority queues.
-- A shuffled queue is an array, kept as a hash by position, from which it draws as TensorFlow does.

local function position(number) return pack('>I4', number) end

local function add_ready(list)
  local values = {}
  for index = 1, #list do
    values[2 * index - 1] = state.shuffled and position(state.ready + index - 1) or '0'
    values[2 * index] = list[index]
  end
  in_parts(state.shuffled and 'HSET' or 'ZADD', READY, values)
  state.ready = state.ready + #list
  reply.changed = reply.changed or #list > 0
end

local function return_ready(entries)
  add_ready(split(entries))
  state.returned = state.returned + #entries / state.width
end

local function peek_ready(count)
  if count == 0 then return {} end
  if not state.shuffled then return call('ZRANGE', READY, 0, count - 1) end
  local fields = {}
  for index = 1, count do fields[index] = position(index - 1) end
  return in_parts('HMGET', READY, fields)
end

-- Lua has no 64-bit product for Philox, so the servers keep a stock of its samples here.
local function has_samples(count)
  if state.shuffled and state.samples_used + count > state.samples_from + call('STRLEN', RANDOM) / 4 then
    reply.samples_wanted = count
  end
  return not reply.samples_wanted
end

function operations.stock()
  if args.first <= state.samples_used and args.first >= state.samples_from then
    call('SET', RANDOM, blob)
    state.samples_from = args.first
  end
end

local function take_shuffled(count)
  local size, left, first = state.ready, state.ready - count, 4 * (state.samples_used - state.samples_from)
  local samples = call('GETRANGE', RANDOM, first, first + 4 * count - 1)
  local picks, tail, inner, inner_fields, at = {}, {}, {}, {}, {}
  for index = 1, count do
    local pick = read('>I4', samples, 4 * index - 3) % (size - index + 1)
    picks[index], tail[index] = pick, position(size - index)
    if pick < left and not at[pick] then
      at[pick], inner[#inner + 1], inner_fields[#inner_fields + 1] = true, pick, position(pick)
    end
  end
  for index, entry in ipairs(in_parts('HMGET', READY, tail)) do at[size - index] = entry end
  for index, entry in ipairs(in_parts('HMGET', READY, inner_fields)) do at[inner[index]] = entry end
  local taken, moved = {}, {}
  for index = 1, count do
    local pick = picks[index]
    taken[index], at[pick] = at[pick], at[size - index]
  end
  for index = 1, #inner do moved[2 * index - 1], moved[2 * index] = inner_fields[index], at[inner[index]] end
  in_parts('HDEL', READY, tail)
  in_parts('HSET', READY, moved)
  state.samples_used = state.samples_used + count
  return taken
end

local function take_ready(count)
  local taken = state.shuffled and take_shuffled(count) or peek_ready(count)
  if not state.shuffled then call('ZREMRANGEBYRANK', READY, 0, count - 1) end
  state.ready = state.ready - count
  reply.changed = true
  return table.concat(taken)
end

function operations.peek() answer = table.concat(peek_ready(math.min(args.count, state.ready))) end

-- Drop the ready entries in the blob, whose payloads are lost. It is rare, so the order is simply made again.
operations.discard = once(function()
  local kept, lost = sift(peek_ready(state.ready))
  call('DEL', READY)
  state.ready, reply.lost = 0, #lost
  add_ready(kept)
  acknowledge(table.concat(lost))
end)

