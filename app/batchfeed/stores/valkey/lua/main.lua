-- The queue's beginning and end, and the running of one operation.

function operations.create()
  call('HSETNX', NOTES, 'identity', blob)
  state.history = state.history or current_history()
end

function operations.note()
  reply.changed = args.set and call('HSETNX', NOTES, args.key, blob) == 1
  local value = call('HGET', NOTES, args.key)
  reply.found, answer = value ~= false, value or ''
end

local function hint(consumer)
  call('PUBLISH', args.channel, table.concat({ state.incarnation, args.server, consumer or '' }, ' '))
end

if ARGV[1] == 'create' then state = state or args.state end
if not state then return false end
if ARGV[1] == 'destroy' then
  local chunks = table.concat(call('HKEYS', CHUNKS))
  call('UNLINK', unpack(KEYS))
  hint()
  return { '{}', '', '', chunks }
end

-- Whatever is overdue goes first, so no server has to be there when it falls due.
local overdue = call('ZRANGEBYSCORE', DEADLINES, '-inf', now, 'WITHSCORES', 'LIMIT', 0, 1000)
for index = 1, #overdue, 2 do
  local name = overdue[index]
  local kind, id = string.match(name, '(%a+):(.*)')
  local later = on_expiry[kind] and on_expiry[kind](id, tonumber(overdue[index + 1]))
  if later then call('ZADD', DEADLINES, later, name) else forget(name) end
end

operations[ARGV[1]]()

for name, consumer in pairs(consumers) do
  if consumer then call('HSET', CONSUMERS, name, cjson.encode(consumer)) else call('HDEL', CONSUMERS, name) end
end
state.listening = call('EXISTS', DEADLINES) == 1 and listening or nil
reply.tick_within = state.listening and listening.counted * 0.8
local saved = cjson.encode(state)
-- WAIT covers a connection's own last write, so a caller who will wait must write even if it only looked.
if saved ~= stored or args.safe then call('SET', STATE, saved) end
if reply.changed then hint(reply.moved) end
reply.state, reply.now, reply.full, reply.expired = state, now, limit_reached(), #overdue / 2
reply.consumer = args.consumer and consumers[args.consumer] or nil
return { cjson.encode(reply), answer, table.concat(freed), table.concat(emptied) }
