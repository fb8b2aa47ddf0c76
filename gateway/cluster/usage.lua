-- One replica's turn at the shared usage: it hands in entries, and gets those that have changed since it last looked.
-- An entry is its number of requests, a space, and an opaque value. Of two with one name, the one with more is the later.
local meta, entries, by_change, by_hour = KEYS[1], KEYS[2], KEYS[3], KEYS[4]
local ask = cjson.decode(ARGV[1])
local clock = redis.call('TIME')

-- Redis may evict any one key. Then all start afresh, and the new epoch makes every replica hand in what it has.
local size = tonumber(redis.call('HGET', meta, 'size'))
if size ~= redis.call('HLEN', entries) or size ~= redis.call('ZCARD', by_change) or size ~= redis.call('ZCARD', by_hour) then
  redis.call('UNLINK', unpack(KEYS))
  redis.call('HSET', meta, 'epoch', clock[1] .. '.' .. clock[2], 'change', 0)
end

for _, entry in ipairs(ask.entries) do
  local name, hour, requests, value = unpack(entry)
  local known = redis.call('HGET', entries, name)
  if not known or (tonumber(known:match('^%d+')) or 0) < requests then
    redis.call('HSET', entries, name, string.format('%d ', requests) .. value)
    redis.call('ZADD', by_change, redis.call('HINCRBY', meta, 'change', 1), name)
    redis.call('ZADD', by_hour, hour, name)
  end
end

-- The oldest hours go first, and no more at a time than can have come in, so that a turn stays short.
local too_old = redis.call('ZCOUNT', by_hour, '-inf', clock[1] - ask.life)
local excess = math.min(math.max(redis.call('ZCARD', by_hour) - ask.most, too_old), ask.batch)
if excess > 0 then
  local names = redis.call('ZRANGE', by_hour, 0, excess - 1)
  redis.call('HDEL', entries, unpack(names))
  redis.call('ZREM', by_change, unpack(names))
  redis.call('ZREM', by_hour, unpack(names))
end
redis.call('HSET', meta, 'size', redis.call('HLEN', entries))
for _, key in ipairs(KEYS) do redis.call('EXPIRE', key, ask.life) end

-- A count of changes that has gone back shows that Redis was restored from an older copy.
local epoch, latest = unpack(redis.call('HMGET', meta, 'epoch', 'change'))
local lost = ask.epoch ~= epoch or ask.seen > tonumber(latest)
local seen = lost and 0 or ask.seen
local changed = redis.call('ZRANGEBYSCORE', by_change, seen + 1, '+inf', 'WITHSCORES', 'LIMIT', 0, ask.batch)
local values = {}
for i = 1, #changed, 2 do
  values[#values + 1] = redis.call('HGET', entries, changed[i])
  seen = tonumber(changed[i + 1])
end
return {epoch, seen, lost and 1 or 0, values}
