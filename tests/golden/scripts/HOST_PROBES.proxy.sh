systemctl show-environment | sed -nE '/^no_proxy=/Ip; s/^(https?|all)_proxy=.+/proxy/Ip'
