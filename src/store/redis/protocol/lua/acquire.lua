-- Takes locks.
--
-- Own keys  this connection's void mark, and the fence counter
-- Options   ttl, listen, turnstile (its TTL), starving, fenced, behind, ignore, marker (its
--           TTL), and record
-- Keys      a turnstile, a record and a rival's lock, where the options call for them
-- Args      the lock's value; with record a prefix; the start of a record to ignore; the marker
-- Result    1, {'granted', fence or '', the record passed over or ''}, {'busy', the holder's
--           value} or the record that stopped it
local void, counter = key(), key()
if call('EXISTS', void) == 1 then return redis.error_reply(VOID) end
-- Locks that this call has written since it read them.
local written, fence = {}, nil

local function next_fence()
  local time, last = call('TIME'), tonumber(call('GET', counter)) or 0
  local digits = string.format('%016.0f', math.max(time[1] * 1e6 + time[2], last + 1))
  call('SET', counter, digits)
  return digits
end

return each(function(lock, held, o)
  local turnstile, record, rival = o.turnstile and key(), o.record and key(), o.behind and key()
  local value, prefix = arg(), o.record and arg()
  local ignored, marker = o.ignore and arg(), o.marker and arg()
  held = written[lock] or held
  local next = turnstile and call('GET', turnstile)
  local token = (held or next) and sub(value, 2, 17)
  local is_next = next and is_held_by(next, token)

  local blocker = held or next
  if blocker and not is_held_by(blocker, token) then
    if o.starving and (is_next or not next) then
      call('PSETEX', turnstile, o.turnstile, next or value)
    end
    if o.listen and sub(blocker, 1, 1) == '-' then
      call('SETRANGE', held and lock or turnstile, 0, 'w')
      written[lock] = held and 'w' .. sub(held, 2)
    end
    return {'busy', blocker}
  end

  local stored = record and call('EXISTS', record) == 1 and excerpt(record)
  if stored and ignored and sub(stored, 1, #ignored) == ignored then stored = false end
  local passed_over = stored ~= marker and stored
  -- A repeat of a granted acquire has already passed its record.
  if passed_over and not held and (stored == '' or sub(stored, 1, #prefix) == prefix)
      and not (rival and call('EXISTS', rival) == 1) then
    return stored
  end

  if o.fenced then fence = fence or next_fence() end
  if blocker then value = sub(blocker, 1, 1) .. sub(value, 2) end
  if o.fenced then value = value .. fence end
  call('PSETEX', lock, o.ttl, value)
  written[lock] = value
  if marker and not stored then call('PSETEX', record, o.marker, marker) end
  if is_next then call('DEL', turnstile) end
  return (o.fenced or passed_over) and {'granted', o.fenced and fence or '', passed_over or ''} or 1
end)
