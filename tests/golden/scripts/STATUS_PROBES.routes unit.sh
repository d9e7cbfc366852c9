systemctl is-active kubexm-routes
