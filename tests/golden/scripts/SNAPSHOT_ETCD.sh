# Takes a snapshot, proves it, and only then removes the oldest of those that it took itself.
set -e; umask 077
mkdir -p FOLDER; draft=FOLDER/.draft; list=FOLDER/.kubexm-snapshots
trap 'rm -f $draft $draft.part' EXIT
ETCDCTL $draft
etcdutl snapshot status $draft; sync $draft
name=FOLDER/snapshot-$(date -u +%Y%m%dT%H%M%S.%NZ).db
echo $name >>$list; mv $draft $name
for old in $(head -n -KEEP $list); do
  case $old in FOLDER/snapshot-*.db) rm -f "$old" ;; esac
done
tail -n KEEP $list >$list.new; mv $list.new $list
