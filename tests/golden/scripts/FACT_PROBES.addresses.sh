ip -o -4 address
