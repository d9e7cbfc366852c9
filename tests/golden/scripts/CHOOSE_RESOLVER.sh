# Chooses the pods' resolver file: a loopback resolver would send CoreDNS round in a circle, and
# with none it does not start. With "check", fails if the choice would change.
set -e
chosen=/etc/kubexm/resolv.conf usable='' text=''
servers() { sed -nE 's/^nameserver[[:space:]]+([[:alnum:]_.:]+).*/\1/p' "$1" 2>/dev/null || :; }
for file in /etc/resolv.conf /run/systemd/resolve/resolv.conf; do
  remote=$(servers $file | grep -vE '^(127[.]|::1$)') || continue
  usable="$usable $remote"
  [ "$remote" = "$(servers $file)" ] || continue
  [ "$(readlink $chosen)" != $file ] || exit 0
  [ "$1" != check ] || exit 1
  ln -sfn $file $chosen; exit
done
# At boot a file may be empty only until DHCP has answered.
if [ "$1" = start ] && [ -e $chosen ] && [ -z "$usable$(servers $chosen)" ]; then exit 0; fi
[ -n "$usable" ] || usable=ADDRESS
for server in $usable; do
  echo "$text" | grep -qxF "nameserver $server" || text=$(echo "$text"; echo "nameserver $server")
done
text=$(echo "$text" | grep .)
if [ ! -L $chosen ] && [ "$(cat $chosen 2>/dev/null)" = "$text" ]; then exit 0; fi
[ "$1" != check ] || exit 1
echo "$text" >$chosen.new; mv $chosen.new $chosen
