-- Extends a batch of locks.
--
-- KEYS    n locks
-- ARGV    the TTL, then n tokens
-- Result  one letter for each lock: y extended, n not held by that token
local seen, letters = redis.call('MGET', unpack(KEYS)), {}
for i = 1, #KEYS do
  letters[i] = 'n'
  if seen[i] and string.sub(seen[i], 2, 17) == ARGV[1 + i] then
    redis.call('PEXPIRE', KEYS[i], ARGV[1])
    letters[i] = 'y'
  end
end
return {table.concat(letters)}
