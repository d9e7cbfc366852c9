snapshot=/var/lib/kubexm/snapshot.db revision=REVISION
rm -rf DATA/restored; mkdir -p DATA; chmod 700 DATA
taken_at=$(etcdutl snapshot status $snapshot | cut -d, -f2)
etcdutl snapshot restore $snapshot --data-dir DATA/restored --name NAME \
  --initial-cluster PEERS --initial-cluster-token TOKEN \
  --initial-advertise-peer-urls PEER_URL --mark-compacted \
  --bump-revision $((revision - taken_at))
rm $snapshot
