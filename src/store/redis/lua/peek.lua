-- Looks at a batch of locks and records.
--
-- KEYS    a column of n locks, and one of records
-- Result  the letter s for each lock; then for each: its value or '', its TTL, its record's TTL
local n = #KEYS / 2
local seen, result = redis.call('MGET', unpack(KEYS, 1, n)), {string.rep('s', n)}
for i = 1, n do
  result[3 * i - 1] = seen[i] or ''
  result[3 * i] = redis.call('PTTL', KEYS[i])
  result[3 * i + 1] = redis.call('PTTL', KEYS[n + i])
end
return result
