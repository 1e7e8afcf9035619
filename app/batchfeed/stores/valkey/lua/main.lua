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
local overdue = call('ZRANGEBYSCORE', DEADLINES, '-inf', now, 'LIMIT', 0, 1000)
for _, name in ipairs(overdue) do
  local kind, id = string.match(name, '(%a+):(.*)')
  if on_expiry[kind] then on_expiry[kind](id) end
  forget(name)
end

operations[ARGV[1]]()

for name, consumer in pairs(consumers) do
  if consumer then call('HSET', CONSUMERS, name, cjson.encode(consumer)) else call('HDEL', CONSUMERS, name) end
end
local saved = cjson.encode(state)
-- WAIT covers a connection's own last write, so a caller who will wait must write even if it only looked.
if saved ~= stored or args.safe then call('SET', STATE, saved) end
if reply.changed then hint(reply.moved) end
reply.state, reply.now, reply.full, reply.expired = state, now, limit_reached(), #overdue
reply.consumer = args.consumer and consumers[args.consumer] or nil
return { cjson.encode(reply), answer, table.concat(freed), table.concat(emptied) }
