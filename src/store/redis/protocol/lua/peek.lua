-- Looks at locks and records.
--
-- Keys     the record
-- Result   {'seen', the lock's value or '', the record or '', the lock's PTTL, the record's PTTL}
return each(function(lock, held)
  local record = key()
  return {'seen', held or '', excerpt(record), call('PTTL', lock), call('PTTL', record)}
end)
