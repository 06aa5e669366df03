-- Arguments: "new_users" or "duplicates", then a number that no other run uses.
-- The last line printed is: requests, microseconds, median latency, answers that were not 2xx.
wrk.method = 'POST'

function init(arguments)
  wrk.headers.Cookie = 'session=held'
  local held = wrk.format()
  local before, after = held:match('^(.*session=)held(.*)$')
  local serial = 0
  before = before .. arguments[2] .. '-'
  request = function()
    if arguments[1] == 'duplicates' then return held end
    serial = serial + 1
    return before .. serial .. after
  end
end

-- wrk only asks for each request if this name exists when the script is loaded.
function request() end

function done(summary, latency)
  print(string.format('%d %d %d %d', summary.requests, summary.duration, latency:percentile(50), summary.errors.status))
end
