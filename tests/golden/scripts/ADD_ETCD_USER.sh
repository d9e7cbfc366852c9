getent group etcd >/dev/null || { note 'group etcd'; groupadd -r etcd; }
getent passwd etcd >/dev/null ||
  { note 'user etcd'; useradd -r -M -g etcd -d /nonexistent -s /sbin/nologin etcd; }
noted 'tree 'DATA || [ ! -d DATA ] || [ "$(stat -Lc %U DATA)" = etcd ] ||
  note "owner $(stat -Lc %u:%g DATA) "DATA
mkdir -p DATA; chown etcd:etcd DATA; chmod 700 DATA
