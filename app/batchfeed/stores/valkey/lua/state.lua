-- The queue's state, and what every operation needs. The files here are joined into one script, in the order that
-- script.py gives. They repeat the rules of `core` where those must be atomic; the words of every error stay in Python.

local STATE, READY, RANDOM, CONSUMERS, STEPS, PRODUCERS, AUTOMATIC, CHUNKS, DEADLINES, PASSING, NOTES = unpack(KEYS)
local args, blob = cjson.decode(ARGV[2]), ARGV[3]
local call, sub, pack, read = redis.call, string.sub, struct.pack, struct.unpack

local PRESENCE_MS = 10000 -- How long a server's word that a caller is waiting holds.
local RECHECKS_MS = 3000 -- Well above the time between a waiter's tries.
local REQUEST_MS = 120000 -- How long a request may take between two scripts, or until it is resent.
local SILENCE_MS = 1250 -- The most that a silence counts for; less if a lease is short.
local DEAD_MS = 90000 -- By then the clients of a silent server have gone to another, or given up.
local DEAD_LEASES = 15 -- Or sooner, for a trainer whose short lease asks for its records to return soon.

local stored = call('GET', STATE)
local state = stored and cjson.decode(stored)

-- The queue's time is the store's, less the silences in which no server could reach it. A silence still counts for a
-- little, so that deadlines pass on a store that is often paused. `state.listening` lasts while there are deadlines.
local listening = state and state.listening or { skipped = 0, counted = SILENCE_MS, servers = {} }
local time = call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000) - listening.skipped

local function uncounted(since) return math.max(0, now - since - listening.counted) end

local silence = uncounted(listening.heard or now)
now, listening.skipped = now - silence, listening.skipped + silence

-- For how long in all one server was silent while others were not. Nil if it is taken for dead.
local function missed_by(name, dead_after)
  local server = listening.servers[name]
  if server and now - server.heard < (dead_after or DEAD_MS) then return server.missed + uncounted(server.heard) end
end

listening.servers[args.server] = { missed = missed_by(args.server) or 0, heard = now }
listening.heard = now
for name in pairs(listening.servers) do
  if not missed_by(name) then listening.servers[name] = nil end
end

local operations, on_expiry = {}, {}
local reply, answer, freed, emptied = {}, '', {}, {}

-- Lua's stack takes about 8,000 values.
local function in_parts(command, key, values)
  local results = {}
  for first = 1, #values, 4000 do
    local result = call(command, key, unpack(values, first, math.min(first + 3999, #values)))
    if type(result) == 'table' then
      for index = 1, #result do results[first + index - 1] = result[index] end
    end
  end
  return results
end

-- An entry stands for a record; entries.py gives its layout.
local function split(entries, first)
  local list, width, count = {}, state.width, 0
  for start = first or 1, #entries, width do
    count = count + 1
    list[count] = sub(entries, start, start + width - 1)
  end
  return list
end

-- The entries of a list that are not in the blob, and those that are.
local function sift(list)
  local is_named, others, named = {}, {}, {}
  for _, entry in ipairs(split(blob)) do is_named[entry] = true end
  for _, entry in ipairs(list) do table.insert(is_named[entry] and named or others, entry) end
  return others, named
end

local function weigh(entries, first, last)
  local bytes = 0
  for start = first or 1, last or #entries, state.width do bytes = bytes + read('>I4', entries, start + 28) end
  return bytes
end

local function count_chunks(entries, sign)
  local counts = {}
  for start = 1, #entries, state.width do
    local chunk = sub(entries, start + 16, start + 25)
    counts[chunk] = (counts[chunk] or 0) + sign
  end
  for chunk, count in pairs(counts) do
    if call('HINCRBY', CHUNKS, chunk, count) == 0 then
      call('HDEL', CHUNKS, chunk)
      emptied[#emptied + 1] = chunk
    end
  end
end

-- The records are gone for good. The caller deletes their payloads.
local function acknowledge(entries, bytes)
  state.acknowledged = state.acknowledged + #entries / state.width
  state.bytes = state.bytes - (bytes or weigh(entries))
  state.store_full_until = nil
  count_chunks(entries, -1)
  freed[#freed + 1] = entries
  reply.changed = true
end

-- PASSING holds what lasts only until a deadline, under the name "kind:id".
local function keep(name, value, milliseconds)
  call('ZADD', DEADLINES, now + milliseconds, name)
  return call('HSET', PASSING, name, value) == 1
end

local function forget(name)
  call('ZREM', DEADLINES, name)
  return call('HDEL', PASSING, name) == 1
end

-- An operation that cannot be repeated gives a resent request the first one's reply.
local function once(operation)
  return function()
    local name = 'receipt:' .. args.request
    local receipt = call('HGET', PASSING, name)
    if receipt then
      reply = cjson.decode(receipt)
    else
      operation()
      keep(name, cjson.encode(reply), REQUEST_MS)
    end
  end
end

local function is_sealed() return state.closed and state.offers == 0 end

local function limit_reached()
  local size, count = state.refused_size or 1, state.enqueued - state.acknowledged
  if state.offers == 0 then size = math.min(size, math.max(1, math.floor(state.bytes / math.max(1, count)))) end
  if state.max_bytes and state.bytes + size > state.max_bytes then return 'max_bytes' end
  if state.store_full_until and now < state.store_full_until then return 'store' end
end

