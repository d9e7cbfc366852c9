# Renews this host's certificates once any has fewer than 90 days left.
set -e
table=$(LIST_DATES)
echo "$table" | grep -vE '^(ca|etcd-ca|front-proxy-ca) ' | grep -qE 'UTC +(<invalid>|[0-9]+[hms]|[1-8]?[0-9]d) ' || [ -e /var/lib/kubexm/renewing ] || exit 0
: >/var/lib/kubexm/renewing
RENEW_ETCD
RENEW_CONTROL_PLANE
rm /var/lib/kubexm/renewing
