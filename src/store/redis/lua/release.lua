-- Releases a batch of locks, and settles their records.
--
-- KEYS    a column of n locks; one of records if KEEP or MARKED; one of answers if KEEP or SHARE
-- ARGV    options, how long a shared answer stays, the wake channel; then a column of n tokens,
--         and one of markers if MARKED
-- Result  one letter for each lock, then a message for each e:
--         y was held, n was not, e released but its record could not be written
--
-- The caller has just set each answer under its own key, with the record's TTL if KEEP. Moving
-- it from there spares Lua from copying and hashing its bytes.
local KEYS, ARGV, find = KEYS, ARGV, string.find
local options = ARGV[1] + 0
local MARKED, KEEP, SHARE = options % 2 >= 1, options % 4 >= 2, options >= 4
local n = (#ARGV - 3) / (MARKED and 2 or 1)
local seen = redis.call('MGET', unpack(KEYS, 1, MARKED and 2 * n or n))

-- Usually every lock is still held and nobody waits for any, so one command frees them all.
for i = 1, options == 0 and n or 0 do
  local held = seen[i]
  if not held or find(held, ARGV[3 + i], 2, true) ~= 2 or held:byte() ~= 45 then break end -- '-'
  if i == n then
    redis.call('DEL', unpack(KEYS))
    return {string.rep('y', n)}
  end
end

local pcall, answers = redis.pcall, #KEYS - n
local letters, result, doomed, count, awaited = {}, {''}, {}, 0, {}

local function doom(key)
  count = count + 1
  doomed[count] = key
end

local function settle(i, is_mine, is_awaited)
  local record, answer = KEYS[n + i], KEYS[answers + i]
  local is_marked = MARKED and seen[n + i] == ARGV[3 + n + i]
  local is_shared = SHARE and (is_awaited or not is_mine)
  local wrote
  if KEEP then
    local may_replace = is_marked or (is_mine and not MARKED)
    if is_shared and may_replace then
      wrote = pcall('COPY', answer, record, 'REPLACE')
    elseif is_shared then
      wrote = pcall('COPY', answer, record)
    else
      wrote = pcall(may_replace and 'RENAME' or 'RENAMENX', answer, record)
    end
  elseif is_marked then
    doom(record)
  end
  local failure = type(wrote) == 'table' and wrote.err
  if is_shared then
    pcall('PEXPIRE', answer, ARGV[2])
  elseif wrote == 0 or failure or (SHARE and not KEEP) then
    doom(answer)
  end
  return failure
end

for i = 1, n do
  local held = seen[i]
  local is_mine = held and find(held, ARGV[3 + i], 2, true) == 2
  local is_awaited = is_mine and held:byte() == 119 -- 'w'
  letters[i] = is_mine and 'y' or 'n'
  if is_mine then doom(KEYS[i]) end
  if is_awaited then awaited[#awaited + 1] = KEYS[i] end
  local failure = options > 0 and settle(i, is_mine, is_awaited)
  if failure then
    letters[i] = 'e'
    result[#result + 1] = failure
  end
end

if count > 0 then redis.call('DEL', unpack(doomed)) end
-- Waiters also re-check by themselves, so a user who may not publish loses only time.
if awaited[1] then pcall('PUBLISH', ARGV[3], table.concat(awaited, ' ')) end
result[1] = table.concat(letters)
return result
