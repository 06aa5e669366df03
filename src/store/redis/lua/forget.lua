-- Deletes a batch of records, except those whose lock is held.
--
-- KEYS    a column of n locks, and one of records
-- Result  one letter for each record, then the holder's value for each b:
--         y deleted, n there was none, b its lock is held
local n = #KEYS / 2
local seen, result = redis.call('MGET', unpack(KEYS, 1, n)), {''}
for i = 1, n do
  if seen[i] then
    result[1], result[#result + 1] = result[1] .. 'b', seen[i]
  else
    result[1] = result[1] .. (redis.call('DEL', KEYS[n + i]) == 1 and 'y' or 'n')
  end
end
return result
