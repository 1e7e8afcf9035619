-- The ready records. Entries sort by priority and then id, so a sorted set serves both FIFO and priority queues.
-- A shuffled queue is an array, from which it draws as TensorFlow does. It is kept as a hash of small pages, since a
-- command costs more for each value than for its bytes.

local PAGE = 4

local function page_name(page) return pack('>I4', page) end

local function add_ready(entries)
  local values, count = {}, #entries / state.width
  if count == 0 then return end
  if state.shuffled then
    local page, span = math.floor(state.ready / PAGE), PAGE * state.width
    entries = (call('HGET', READY, page_name(page)) or '') .. entries
    for index = 1, math.ceil(#entries / span) do
      values[2 * index - 1], values[2 * index] = page_name(page + index - 1), sub(entries, (index - 1) * span + 1, index * span)
    end
  else
    for index, entry in ipairs(split(entries)) do values[2 * index - 1], values[2 * index] = '0', entry end
  end
  in_parts(state.shuffled and 'HSET' or 'ZADD', READY, values)
  state.ready, reply.changed = state.ready + count, true
end

local function return_ready(entries)
  add_ready(entries)
  state.returned = state.returned + #entries / state.width
end

local function peek_ready(count)
  if count == 0 then return '' end
  if not state.shuffled then return table.concat(call('ZRANGE', READY, 0, count - 1)) end
  local names = {}
  for index = 1, math.ceil(count / PAGE) do names[index] = page_name(index - 1) end
  return sub(table.concat(in_parts('HMGET', READY, names)), 1, count * state.width)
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
  local size, width, first = state.ready, state.width, 4 * (state.samples_used - state.samples_from)
  local samples, left = call('GETRANGE', RANDOM, first, first + 4 * count - 1), state.ready - count
  -- The tail, from which records move into the places of those taken, begins with the page that `left` falls in.
  local tail_start, tail_names = left - left % PAGE, {}
  for page = tail_start / PAGE, (size - 1) / PAGE do tail_names[#tail_names + 1] = page_name(page) end
  local tail = split(table.concat(in_parts('HMGET', READY, tail_names)))
  local picks, names, index_of = {}, {}, {}
  for turn = 1, count do
    local pick = read('>I4', samples, 4 * turn - 3) % (size - turn + 1)
    local page = (pick - pick % PAGE) / PAGE
    picks[turn] = pick
    if pick < tail_start and not index_of[page] then index_of[page], names[#names + 1] = #names + 1, page_name(page) end
  end
  local pages, taken = in_parts('HMGET', READY, names), {}
  for turn = 1, count do
    local pick, moved = picks[turn], tail[size - turn - tail_start + 1]
    if pick >= tail_start then
      taken[turn], tail[pick - tail_start + 1] = tail[pick - tail_start + 1], moved
    else
      local index, start = index_of[(pick - pick % PAGE) / PAGE], pick % PAGE * width
      local text = pages[index]
      taken[turn], pages[index] = sub(text, start + 1, start + width), sub(text, 1, start) .. moved .. sub(text, start + width + 1)
    end
  end
  local kept = left > tail_start and { tail_names[1], table.concat(tail, '', 1, left - tail_start) } or {}
  for index, name in ipairs(names) do kept[#kept + 1], kept[#kept + 2] = name, pages[index] end
  in_parts('HDEL', READY, tail_names)
  in_parts('HSET', READY, kept)
  state.samples_used = state.samples_used + count
  return table.concat(taken)
end

local function take_ready(count)
  local taken = state.shuffled and take_shuffled(count) or peek_ready(count)
  if not state.shuffled then call('ZREMRANGEBYRANK', READY, 0, count - 1) end
  state.ready, reply.changed = state.ready - count, true
  return taken
end

function operations.peek() answer = peek_ready(math.min(args.count, state.ready)) end

-- Drop the ready entries in the blob, whose payloads are lost. It is rare, so the order is simply made again.
operations.discard = once(function()
  local kept, lost = sift(split(peek_ready(state.ready)))
  call('DEL', READY)
  state.ready, reply.lost = 0, #lost
  add_ready(table.concat(kept))
  acknowledge(table.concat(lost))
end)

