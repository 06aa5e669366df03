-- Takes a batch of locks.
--
-- KEYS    this connection's void marker; the fence counter if FENCED; then a column of n locks,
--         and one each of turnstiles if IN_TURN, rival locks if BEHIND, records if MATCH or MARK
-- ARGV    options, lock TTL, marker TTL, turnstile TTL; then a column of n lock values, and one
--         of record prefixes if MATCH or of markers if MARK
-- Result  one letter for each lock; the fence if FENCED; then a detail for each b or e:
--         y granted, b busy (the holder's value), f stopped by its record, e error (the message)
--
-- A lock's value is a mark ('-', or 'w' once awaited), a 16-byte token and a note.
local call, pcall, sub, band = redis.call, redis.pcall, string.sub, bit.band
local options, ttl = tonumber(ARGV[1]), ARGV[2]
local LISTENING, IN_TURN, STARVING = band(options, 1) > 0, band(options, 2) > 0, band(options, 4) > 0
local FENCED, MATCH = band(options, 8) > 0, band(options, 16) > 0
local BEHIND, MARK = band(options, 32) > 0, band(options, 64) > 0

local n = (#ARGV - 4) / ((MATCH or MARK) and 2 or 1)
local locks = FENCED and 2 or 1
local turnstiles = locks + n
local rivals = IN_TURN and turnstiles + n or turnstiles
local records = BEHIND and rivals + n or rivals

-- Records are left out: they can be large, and Lua would copy and hash every byte.
local seen = call('MGET', unpack(KEYS, 1, records))
if seen[1] then
  return redis.error_reply('VOID the sender has given up on this connection')
end

local letters, result, fence = {}, {''}, nil
if FENCED then
  local time = call('TIME')
  fence = string.format('%016.0f', math.max(time[1] * 1e6 + time[2], (tonumber(seen[2]) or 0) + 1))
  call('SET', KEYS[2], fence)
  result[2] = fence
end

-- What this call has written, which `seen` is too early to show.
local written = {}

local function same_token(a, b)
  return sub(a, 2, 17) == sub(b, 2, 17)
end

local function busy(key, value, turnstile, may_go_next, mine)
  if LISTENING and sub(value, 1, 1) == '-' then
    written[key] = 'w' .. sub(value, 2)
    pcall('SETRANGE', key, '0', 'w')
  end
  if STARVING and may_go_next then
    written[turnstile] = may_go_next == true and mine or may_go_next
    pcall('PSETEX', turnstile, ARGV[4], written[turnstile])
  end
  return 'b', value
end

local function acquire(i)
  local lock, value = KEYS[locks + i], ARGV[4 + i]
  local held = written[lock] or seen[locks + i]
  local turnstile = IN_TURN and KEYS[turnstiles + i]
  local next = turnstile and (written[turnstile] or seen[turnstiles + i])
  local is_next = next and same_token(next, value)

  if held and not same_token(held, value) then
    return busy(lock, held, turnstile, not next or (is_next and next), value)
  elseif not held and next and not is_next then
    return busy(turnstile, next)
  end

  -- A repeat of a granted acquire has been through this.
  local record = not held and KEYS[records + i]
  if record and MARK then
    local set = pcall('SET', record, ARGV[4 + n + i], 'NX', 'PX', ARGV[3])
    if not set then return 'f' elseif set.err then return 'e', set.err end
  elseif record and not (BEHIND and seen[rivals + i]) then
    local prefix = ARGV[4 + n + i]
    local head = prefix == '' and pcall('EXISTS', record) or pcall('GETRANGE', record, '0', #prefix - 1)
    if type(head) == 'table' then return 'e', head.err end
    if head == prefix or head == 1 then return 'f' end
  end

  if held or is_next then
    value = sub(held or next, 1, 1) .. sub(value, 2)
  end
  if fence then value = value .. fence end
  local failure = pcall('PSETEX', lock, ttl, value).err
  if failure then
    if record and MARK then pcall('DEL', record) end
    return 'e', failure
  end
  written[lock] = value
  if is_next then pcall('DEL', turnstile) end
  return 'y'
end

for i = 1, n do
  local letter, detail = acquire(i)
  letters[i] = letter
  if detail then result[#result + 1] = detail end
end
result[1] = table.concat(letters)
return result
