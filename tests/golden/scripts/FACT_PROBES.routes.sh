ip -4 route
