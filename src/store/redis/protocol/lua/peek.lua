-- Looks at locks and records.
--
-- Options  record (how many of its bytes to return)
-- Keys     the record
-- Result   {'seen', the lock's value or '', the record or '', the lock's PTTL, the record's PTTL}
return each(function(lock, held, o)
  local record = key()
  local stored = call('GETRANGE', record, 0, o.record - 1)
  return {'seen', held or '', stored, call('PTTL', lock), call('PTTL', record)}
end)
