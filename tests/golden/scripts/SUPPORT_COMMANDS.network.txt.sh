ip address; ip route; ip rule; ss -ltn
