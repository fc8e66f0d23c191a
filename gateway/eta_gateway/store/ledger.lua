-- Writes to the Valkey store and keeps its accounts, as one step for all replicas.
-- ARGV[1] is JSON: max_bytes, milliseconds, delete (keys), renew (keys), and add (key, account and
-- size of each value). The values follow. Returns how many keys it deleted, and how many it added.
local asked = cjson.decode(ARGV[1])
local EXPIRY, CHARGES, HELD, TOTAL = 'eta:expiry', 'eta:charges', 'eta:held', 'total'
local time = redis.call('TIME')
local now = time[1] * 1000 + time[2] / 1000
local expires = string.format('%.3f', now + asked.milliseconds)

local function keys_of(account) return 'eta:keys:' .. account end
local function held(account) return tonumber(redis.call('HGET', HELD, account)) or 0 end
local function charge_of(key)
  return string.match(redis.call('HGET', CHARGES, key) or '', '^(%d+) (.*)$')
end

local function count(account, size)
  redis.call('HINCRBY', HELD, TOTAL, size)
  if redis.call('HINCRBY', HELD, account, size) == 0 then redis.call('HDEL', HELD, account) end
end

local function start_time(key, account)
  redis.call('PEXPIRE', key, asked.milliseconds)
  redis.call('ZADD', EXPIRY, expires, key)
  redis.call('ZADD', keys_of(account), expires, key)
end

local function drop(key)
  local size, account = charge_of(key)
  if account then
    count(account, -size)
    redis.call('HDEL', CHARGES, key)
    redis.call('ZREM', keys_of(account), key)
  end
  redis.call('ZREM', EXPIRY, key)
  return redis.call('DEL', key)
end

local function add(key, account, size, value)
  drop(key)
  local share = (asked.max_bytes - held(TOTAL) + held(account)) / 2
  if size > share then return false end
  while held(account) + size > share do
    local oldest = redis.call('ZPOPMIN', keys_of(account))[1]
    if not oldest then return false end
    drop(oldest)
  end
  redis.call('SET', key, value)
  redis.call('HSET', CHARGES, key, size .. ' ' .. account)
  count(account, size)
  start_time(key, account)
  return true
end

-- Valkey has dropped these values itself. Their charges go here, a bounded number at a time.
for _, key in ipairs(redis.call('ZRANGEBYSCORE', EXPIRY, 0, now, 'LIMIT', 0, 1000)) do drop(key) end

local deleted, added = 0, 0
for _, key in ipairs(asked.delete) do deleted = deleted + drop(key) end
for _, key in ipairs(asked.renew) do
  local _, account = charge_of(key)
  if account and redis.call('EXISTS', key) == 1 then start_time(key, account) end
end
for i, new in ipairs(asked.add) do
  if not add(new[1], new[2], new[3], ARGV[i + 1]) then break end
  added = i
end
return { deleted, added }
