-- Takes a batch of locks.
--
-- KEYS    the fence counter if FENCED; a column of n locks; this connection's void marker; then a
--         column each of turnstiles if IN_TURN, rival locks if BEHIND, records if MATCH or MARK
-- ARGV    options, lock TTL, marker TTL, turnstile TTL; then a column of n lock values, and one
--         of record prefixes if MATCH or of markers if MARK
-- Result  one letter for each lock; the fence if FENCED; then a detail for each b or e:
--         y granted, b busy (the holder's value), f stopped by its record, e error (the message)
--
-- A lock's value is a mark ('-', or 'w' once awaited), a 16-byte token and a note.
local KEYS, ARGV, call, pcall = KEYS, ARGV, redis.call, redis.pcall
local options, ttl = ARGV[1] + 0, ARGV[2]
local FENCED, MATCH, MARK = options % 16 >= 8, options % 32 >= 16, options >= 64
local n = (#ARGV - 4) / ((MATCH or MARK) and 2 or 1)
local locks = FENCED and 1 or 0
local void = locks + n + 1

local fence
if FENCED then
  local time, last = call('TIME'), tonumber(call('GET', KEYS[1])) or 0
  fence = string.format('%016.0f', math.max(time[1] * 1e6 + time[2], last + 1))
  call('SET', KEYS[1], fence)
end

-- Usually nothing is in the way, and each lock takes one command.
local first, obstacles = 1, call('EXISTS', unpack(KEYS, void))
while obstacles == 0 do
  local value = fence and ARGV[4 + first] .. fence or ARGV[4 + first]
  local set = pcall('SET', KEYS[locks + first], value, 'NX', 'PX', ttl)
  if not set or set.err then break end
  if MARK then call('PSETEX', KEYS[#KEYS - n + first], ARGV[3], ARGV[4 + n + first]) end
  if first == n then return {string.rep('y', n), fence} end
  first = first + 1
end

-- Likewise when a client retries many keys at once: every one has a record, and none a lock.
if MARK and obstacles == n and options <= 65 and call('EXISTS', unpack(KEYS, 1, void)) == 0 then
  return {string.rep('f', n)}
end

local sub = string.sub
local LISTENING, IN_TURN = options % 2 >= 1, options % 4 >= 2
local STARVING, BEHIND = options % 8 >= 4, options % 64 >= 32
local rivals = IN_TURN and void + n or void
local records = BEHIND and rivals + n or rivals

-- Records are left out: they can be large, and Lua would copy and hash every byte.
local seen = call('MGET', unpack(KEYS, 1, records))
if seen[void] then
  return redis.error_reply('VOID the sender has given up on this connection')
end
-- What is written from here on, which `seen` is too early to show.
local written = {}

local function same_token(a, b)
  return sub(a, 2, 17) == sub(b, 2, 17)
end

local function busy(key, value)
  if LISTENING and sub(value, 1, 1) == '-' then
    written[key] = 'w' .. sub(value, 2)
    pcall('SETRANGE', key, '0', 'w')
  end
  return 'b', value
end

local function acquire(i)
  local lock, value = KEYS[locks + i], ARGV[4 + i]
  local held = written[lock] or seen[locks + i]
  local turnstile = IN_TURN and KEYS[void + i]
  local next = turnstile and (written[turnstile] or seen[void + i])
  local is_next = next and same_token(next, value)

  if held and not same_token(held, value) then
    if STARVING and (is_next or not next) then
      written[turnstile] = next or value
      pcall('PSETEX', turnstile, ARGV[4], next or value)
    end
    return busy(lock, held)
  elseif not held and next and not is_next then
    return busy(turnstile, next)
  end

  -- A repeat of a granted acquire has already passed its record.
  local record = not held and KEYS[records + i]
  if record and not (BEHIND and seen[rivals + i]) then
    local prefix = MATCH and ARGV[4 + n + i] or ''
    if prefix == '' then
      if call('EXISTS', record) == 1 then return 'f' end
    else
      local head = pcall('GETRANGE', record, '0', #prefix - 1)
      if head == prefix then return 'f' elseif head.err then return 'e', head.err end
    end
  end

  if held or is_next then value = sub(held or next, 1, 1) .. sub(value, 2) end
  if fence then value = value .. fence end
  local failure = pcall('PSETEX', lock, ttl, value).err
  if failure then return 'e', failure end
  written[lock] = value
  if record and MARK then call('PSETEX', record, ARGV[3], ARGV[4 + n + i]) end
  if is_next then pcall('DEL', turnstile) end
  return 'y'
end

local letters, result = {string.rep('y', first - 1)}, {'', fence}
for i = first, n do
  letters[i - first + 2], result[#result + 1] = acquire(i)
end
result[1] = table.concat(letters)
return result
