note 'block /etc/hosts'; sh /etc/kubexm/sync-hosts
