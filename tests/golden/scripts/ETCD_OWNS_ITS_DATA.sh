[ "$(stat -Lc '%U:%G %a' DATA)" = 'etcd:etcd 700' ]
