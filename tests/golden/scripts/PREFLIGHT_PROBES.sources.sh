grep -rqsE '^(deb |URIs:|baseurl|mirrorlist|metalink)' \
  /etc/apt/sources.list* /etc/yum.repos.d /etc/zypp/repos.d && echo yes
