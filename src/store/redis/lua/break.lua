-- Deletes a batch of locks, whoever holds them, and announces that.
--
-- KEYS    n locks
-- ARGV    the wake channel
-- Result  one letter for each lock: y deleted, n was free
local letters = {}
for i = 1, #KEYS do
  letters[i] = redis.call('DEL', KEYS[i]) == 1 and 'y' or 'n'
end
redis.pcall('PUBLISH', ARGV[1], table.concat(KEYS, ' '))
return {table.concat(letters)}
