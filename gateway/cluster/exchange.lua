-- One replica's turn at the shared ledger: it hands in its changes and claims, and gets back what it has missed.
-- The ledger is one hash of opaque values. No admission rule lives here.
local meta, state, log, alive, scopes = KEYS[1], KEYS[2], KEYS[3], KEYS[4], KEYS[5]
local ask = cjson.decode(ARGV[1])
local LOG_LENGTH, KEPT, TURN_MS, IDLE_LIFE = 256, 5000, 100, 30 * 86400
local ANY_OTHER = '*'  -- stands in for a scope that has no entry

local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

-- Redis may evict any one key. Every living replica is in the state, so if one is not, the state was lost. A new epoch
-- then makes all of them register again, as it does when `meta` is lost.
for _, replica in ipairs(redis.call('ZRANGE', alive, 0, -1)) do
  if redis.call('HEXISTS', state, replica .. ' here') == 0 then
    redis.call('ZREM', alive, replica)
    redis.call('DEL', meta)
  end
end
redis.call('HSETNX', meta, 'epoch', clock[1] .. '.' .. clock[2])
local epoch, seq, last = unpack(redis.call('HMGET', meta, 'epoch', 'seq', ask.replica))
seq, last = tonumber(seq) or 0, tonumber(last)

-- An exchange that its sender gave up on can still arrive, after the next one.
if last and ask.number <= last then return redis.error_reply('stale exchange') end

local changes = {}
local function set(field, value)
  if value == '' then redis.call('HDEL', state, field) else redis.call('HSET', state, field, value) end
  changes[#changes + 1] = field
  changes[#changes + 1] = value
end

local function forget(replica)
  for _, field in ipairs(redis.call('HKEYS', state)) do
    if field:sub(1, #replica + 1) == replica .. ' ' then set(field, '') end
  end
  redis.call('ZREM', alive, replica)
  redis.call('HDEL', meta, replica)
end

-- If `alive` was lost, what a dead replica left would never expire.
local function give_every_replica_a_life()
  for _, field in ipairs(redis.call('HKEYS', state)) do
    local replica = field:match('^(%S+) here$')
    if replica then redis.call('ZADD', alive, 'NX', now + ask.life, replica) end
  end
end

-- A new epoch counts from 0, so no claim could ever have seen an admission of the old one.
local function drop_old_scopes()
  local entries = redis.call('HGETALL', scopes)
  for i = 1, #entries, 2 do
    if cjson.decode(entries[i + 1]).seq > seq then redis.call('HDEL', scopes, entries[i]) end
  end
end

-- `order` lists the names in `values`, oldest first. If either was lost, it is made again.
local function keep(values, order, name, value)
  if redis.call('HLEN', values) ~= redis.call('LLEN', order) then
    redis.call('DEL', order)
    for _, each in ipairs(redis.call('HKEYS', values)) do redis.call('RPUSH', order, each) end
  end
  if redis.call('HSET', values, name, value) == 1 then redis.call('RPUSH', order, name) end
  while redis.call('LLEN', order) > KEPT do redis.call('HDEL', values, redis.call('LPOP', order)) end
end

-- A scope remembers its last admission, who made it, and the last that anyone else made: a replica's own
-- admissions are always in its mirror. A replica that keeps losing may ask for the next turn.
local function admit(claim)
  local found = {}
  for i, name in ipairs(claim.scopes) do
    local scope = cjson.decode(redis.call('HGET', scopes, name) or redis.call('HGET', scopes, ANY_OTHER))
    local theirs = scope.by == ask.replica and scope.other or scope.seq
    local promised = scope.turn and scope.turn ~= ask.replica and scope.turn_until > now
    if theirs > claim.seen or promised then
      if ask.insist and not promised then
        scope.turn, scope.turn_until = ask.replica, now + TURN_MS
        redis.call('HSET', scopes, name, cjson.encode(scope))
      end
      return 0
    end
    found[i] = theirs
  end
  for i, name in ipairs(claim.scopes) do
    redis.call('HSET', scopes, name, cjson.encode({seq = seq + 1, by = ask.replica, other = found[i]}))
  end
  set(claim.field, claim.value)
  return 1
end

redis.call('ZADD', alive, 'XX', now + ask.life, ask.replica)
for _, replica in ipairs(redis.call('ZRANGEBYSCORE', alive, '-inf', now)) do forget(replica) end

-- Redis may have been flushed, or restored from an older copy. Then the replica must register anew.
local known = ask.register or (last == ask.number - 1 and ask.epoch == epoch)
local granted = {}
if known then
  if ask.register then
    forget(ask.replica)
    drop_old_scopes()
  end
  -- If `scopes` was lost, any of them may have had an admission as late as the last change.
  redis.call('HSETNX', scopes, ANY_OTHER, cjson.encode({seq = seq, other = seq}))
  redis.call('ZADD', alive, now + ask.life, ask.replica)
  redis.call('HSET', meta, ask.replica, ask.number)
  for field, value in pairs(ask.changes) do set(field, value) end
  for i, claim in ipairs(ask.claims) do granted[i] = admit(claim) end
  for _, item in ipairs(ask.keep) do keep(KEYS[6 + 2 * item[1]], KEYS[7 + 2 * item[1]], item[2], item[3]) end
  if ask.renew then
    give_every_replica_a_life()
    for _, key in ipairs(KEYS) do redis.call('EXPIRE', key, IDLE_LIFE) end
  end
end
if ask.leave then forget(ask.replica) end

if #changes > 0 then
  seq = redis.call('HINCRBY', meta, 'seq', 1)
  local message = cjson.encode({epoch, seq, changes})
  redis.call('RPUSH', log, message)
  redis.call('LTRIM', log, -LOG_LENGTH, -1)
  redis.call('PUBLISH', ask.channel, message)
end

local behind, missed, everything = seq - ask.seen, {}, false
if ask.register or ask.reread or ask.epoch ~= epoch or behind < 0 or behind > redis.call('LLEN', log) then
  everything = redis.call('HGETALL', state)
elseif behind > 0 then
  missed = redis.call('LRANGE', log, -behind, -1)
end
return {clock[1], clock[2], epoch, seq, known and 1 or 0, granted, missed, everything}
