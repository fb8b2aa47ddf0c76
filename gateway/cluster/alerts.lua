-- Replaces what has been told, unless another replica was first.
local old, new, life = unpack(ARGV)
if (redis.call('HGET', KEYS[1], 'told') or '') ~= old then return 0 end
redis.call('HSET', KEYS[1], 'told', new)
redis.call('EXPIRE', KEYS[1], life)
return 1
