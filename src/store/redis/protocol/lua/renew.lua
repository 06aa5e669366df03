-- Extends locks.
--
-- Options  ttl
-- Args     the token
-- Result   1 if the token holds the lock, else 0
return each(function(lock, held, o)
  return is_held_by(held, arg()) and call('PEXPIRE', lock, o.ttl) or 0
end)
