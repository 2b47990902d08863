-- Runs one protocol step on each of KEYS. store/memory.rs has the same rules, steps.rs packs the
-- arguments, and docs/redis-layout.md describes the record. Times are this server's, in µs.
--
-- Steps are most of the server's work, and a step's is mostly calls and new strings. So it makes
-- few of either, and compares numbers where `math.max` would read better.

local MAGIC, HEAD, HOLD = 'AC\1', '>c3Hdddd', '>c1c16d'
local HEAD_SIZE, HOLD_SIZE = 37, 25
local NOBODY, DOUBT = string.rep('\0', 16), string.rep('\255', 16)
local DAY = 86400e6
-- A token is kept a little longer than a watch asks, so that the next watches need not write.
local SPARE = 1.01
-- A record is read only this far, unless the rest is to be kept or it has more holds. That leaves
-- more of a value than a token or a handle has.
local START_SIZE, START_END, START_HOLDS = 128, '127', 3
local call, try, pack, unpack = redis.call, redis.pcall, struct.pack, struct.unpack
local sub, find = string.sub, string.find
local KEYS, ARGV = KEYS, ARGV

local channel, greeting, lease_time = ARGV[1], ARGV[2], tonumber(ARGV[3])
-- For a server that drops keys when it is full; see `MemoryPolicy` in steps.rs.
local lasting_fences, lossy = find(ARGV[4], 'f'), find(ARGV[4], 'l')
local time = call('TIME')
local now = time[1] * 1e6 + time[2]
-- A time beyond these can only be damage, and must not block a key for good.
local tomorrow, horizon = now + DAY, now + 8000 * DAY

-- The record of the step's key. A table for each would cost as much as reading it.
local written, mark_end, value, stored, value_end, has_rest, lease, lease_kind, lease_end, changed
-- When the fence of the step's holder ends, and that of writes in doubt. The others stay as bytes.
local own_fence, doubt, other_fences, other_end

local function load(key, holder)
  written, value, stored, has_rest, lease, changed, own_fence, doubt = nil
  mark_end, other_fences, other_end = 0, '', 0
  local bytes = try('GETRANGE', key, '0', START_END)
  if bytes == '' then return end
  changed = true
  if #bytes < HEAD_SIZE then
    if bytes.err and not find(bytes.err, 'WRONGTYPE') then error(bytes) end
    return
  end
  local magic, holds, was_written, mark_ends, was_stored, value_ends, at = unpack(HEAD, bytes)
  if magic ~= MAGIC then return end
  if holds > START_HOLDS then bytes = call('GET', key) else has_rest = #bytes == START_SIZE end
  if #bytes < HEAD_SIZE + holds * HOLD_SIZE then return end
  changed = false

  if mark_ends > now and mark_ends < horizon and was_written < tomorrow then
    written, mark_end = was_written, mark_ends
  end
  for _ = 1, holds do
    local kind, whose, ends
    kind, whose, ends, at = unpack(HOLD, bytes, at)
    if not (ends > now and ends < tomorrow) then
      -- It has ended.
    elseif kind ~= 'F' then
      lease, lease_kind, lease_end = whose, kind, ends
    elseif whose == holder then
      own_fence = ends
    elseif whose == DOUBT then
      doubt = ends
    else
      other_fences = other_fences .. sub(bytes, at - HOLD_SIZE, at - 1)
      if ends > other_end then other_end = ends end
    end
  end
  if value_ends > now and value_ends < horizon and was_stored > 0 and was_stored < tomorrow then
    value, stored, value_end = sub(bytes, at), was_stored, value_ends
  end
end

-- The last expiry that was sent, which the next step mostly shares. A number takes longer to pass
-- to a command than its text does.
local expiry, expiry_text

local function save(key, holder)
  local holds, tail, last = other_fences, value or '', mark_end
  if other_end > last then last = other_end end
  if own_fence then
    holds = pack(HOLD, 'F', holder, own_fence) .. holds
    if own_fence > last then last = own_fence end
  end
  local lasts = lasting_fences and (holds ~= '' or lossy and doubt)
  if doubt then
    holds = pack(HOLD, 'F', DOUBT, doubt) .. holds
    if doubt > last then last = doubt end
  end
  if lease then
    holds = pack(HOLD, lease_kind, lease, lease_end) .. holds
    if lease_end > last then last = lease_end end
  end
  if value then
    if has_rest then tail = tail .. call('GETRANGE', key, START_SIZE, -1) end
    if value_end > last then last = value_end end
  end
  if last <= now then return call('DEL', key) end
  local record = pack(HEAD, MAGIC, #holds / HOLD_SIZE, written or 0, mark_end, value and stored or 0, value and value_end or 0)
    .. holds .. tail
  -- The list of disabled caches is seldom read, so it would be the first to be dropped.
  if lasts or find(key, ':!disabled:{0}', 1, true) then return call('SET', key, record) end
  if last ~= expiry then expiry, expiry_text = last, string.format('%d', math.ceil((last - now) / 1000)) end
  call('SET', key, record, 'PX', expiry_text)
end

local news, told = { greeting }, 1

local function tell(what, key)
  news[told + 1], news[told + 2], told = what, key, told + 2
end

local function take(kind, holder)
  lease, lease_kind, lease_end, changed = holder, kind, now + lease_time, true
end

local function store(payload, life)
  -- The time doubles as the value's serial number.
  stored = stored == now and now + 1 or now
  value, has_rest, value_end, changed = payload, false, now + life, true
end

local function write(key, mark)
  value, written, changed = nil, now, true
  if mark_end < now + mark then mark_end = now + mark end
  tell('\nw ', key)
end

local function unwritten(flag, since)
  -- A record that was dropped may have had any mark, up to the time when it was made again.
  local last = written or lossy and (stored or now + 1) or 0
  return flag ~= 's' or (since <= now and now - since < lease_time and last <= since)
end

local function token()
  return value and #value == 8 and value or nil
end

-- Returns the verdict (yes, no, held or changed), perhaps a token, and a fence that it has lifted.
local function run(key, payload, op, flag, holder, other, life, moment)
  local fenced_by_others = doubt or other_fences ~= ''
  local fenced = own_fence or fenced_by_others
  if op == 'a' then -- acquire
    if fenced or (lease and lease_kind == 'W') then return 'n' end
    if flag ~= 'f' and value and stored ~= moment then return 'c' end
    if not lease or (flag == 'w' and sub(lease, 1, 8) == sub(holder, 1, 8)) then
      take('L', holder)
    elseif flag == 'w' then
      if lease_kind ~= 'A' then lease_kind, changed = 'A', true end
      return 'h'
    end
  elseif op == 'l' then -- fill
    if lease ~= holder then return 'n' end
    lease = nil
    store(payload, life)
  elseif op == 'c' then -- claim
    if not unwritten(flag, moment) then return 'n' end
    take('W', holder)
  elseif op == 'f' then -- fence
    if lease ~= other then lease = nil end
    if other == holder then take('W', holder) end
    if not own_fence or own_fence < now + lease_time then own_fence = now + lease_time end
    write(key, moment)
  elseif op == 'r' then -- release
    local lifted = own_fence and holder
    local put = flag == 'p' and lease == other and not fenced_by_others
    own_fence, lease = nil, nil
    write(key, moment)
    if put then store(payload, life) end
    return put and 'y' or 'n', nil, lifted
  elseif op == 'd' then -- doubt
    own_fence, lease = nil, nil
    doubt = math.max(doubt or 0, now + math.min(life, DAY / 2))
    write(key, moment)
  elseif op == 'b' then -- abandon
    if lease == holder then lease, changed = nil, true end
    if own_fence then own_fence, changed = nil, true end
  elseif op == 'n' then -- renew
    if lease == holder then lease_end, changed = now + lease_time, true end
    if own_fence then own_fence, changed = now + lease_time, true end
  elseif op == 'x' then -- extend
    if not value or stored ~= moment then return 'n' end
    if value_end < now + life then value_end, changed = now + life, true end
  elseif op == 'w' then -- watch
    if lossy and not fenced and not token() then store(payload, life) end
    if fenced or not unwritten(flag, moment) then return 'n' end
    if not token() then
      store(payload, life * SPARE)
    elseif value_end < now + life then
      value_end, changed = now + life * SPARE, true
    end
    return 'y', value
  elseif op == 'm' then -- watch a key, whose token is its mark
    if lossy and not written then written, mark_end, changed = now, now + life, true end
    if fenced or not unwritten(flag, moment) then return 'n' end
    if mark_end < now + life then
      -- A new mark is a random moment long ago, so that it does not pass for a write.
      written, mark_end, changed = written or 1 + unpack('>I6', payload), now + life * SPARE, true
    end
    return 'y', pack('>d', written)
  elseif op == 'v' then -- check a key
    if fenced or not written then return 'n' end
    return 'y', pack('>d', written)
  else -- check
    if fenced or not token() then return 'n' end
    return 'y', value
  end
  return 'y'
end

local replies = { pack('>d', now) }
for index = 1, #KEYS do
  local key, payload = KEYS[index], ARGV[4 + 2 * index]
  local op, flag, holder, other, life, moment = unpack('>c1c1c16c16dd', ARGV[3 + 2 * index])
  load(key, holder)
  local awaited, before = lease and lease_kind == 'A', value
  local ago = not written and -1 or written < now and now - written or 0
  local verdict, given, lifted = run(key, payload, op, flag, holder, other, life, moment)
  -- The caller deletes the pieces of a large entry that has gone; see pieces.rs.
  if before and before ~= value and #before == 9 and string.byte(before) == 255 then
    given = given or sub(before, 2)
  end
  if changed then save(key, holder) end
  if awaited and not (lease and lease_kind == 'A') then tell('\ne ', key) end
  replies[index + 1] =
    pack('>c1c16dBc8', verdict, lease or lifted or NOBODY, ago, given and 1 or 0, given or NOBODY)
end
if told > 1 then
  -- Without a channel, the caller publishes the news.
  if channel == '' then return table.concat(replies) .. table.concat(news) end
  redis.call('PUBLISH', channel, table.concat(news))
end
return table.concat(replies)
